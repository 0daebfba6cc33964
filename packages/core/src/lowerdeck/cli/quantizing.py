"""The command-line options that ask for quantization."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from lowerdeck import plugins
from lowerdeck.cli.options import EXISTING_PATH, combined

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from lowerdeck.quantize import Quantize


def _pairs(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    if any("=" not in item for item in given):
        raise click.BadParameter("write it as LAYER=SCHEME, such as head=float.")
    return dict(item.rsplit("=", 1) for item in given)


quantize_options = combined(
    click.option(
        "--quantize",
        "scheme",
        metavar="SCHEME",
        help="One of the target's: int8, uint8, int16x8, dynamic-int8, dynamic-int4 or fp16.",
    ),
    click.option(
        "--calibration",
        type=EXISTING_PATH,
        multiple=True,
        help="Typical inputs: a .npy or .npz file, or a folder of them. May be repeated.",
    ),
    click.option(
        "--ranges",
        type=click.Choice(["mse", "minmax", "percentile"]),
        help="How activation ranges are chosen.  [default: mse]",
    ),
    click.option(
        "--percentile", type=float, help="The percentile for --ranges percentile.  [default: 99.99]"
    ),
    click.option(
        "--precision",
        metavar="LAYER=SCHEME",
        multiple=True,
        callback=_pairs,
        help="Use another scheme, or float, for a module path or an operator. May be repeated.",
    ),
    click.option(
        "--snr-goal",
        type=float,
        metavar="DB",
        help="Raise the precision of as few layers as needed for every output to reach this SNR.",
    ),
    click.option(
        "--io",
        type=click.Choice(["float", "int8", "uint8", "int16"]),
        help="The type of the inputs and outputs that are float in the model.",
    ),
    click.option(
        "--no-check",
        "check",
        is_flag=True,
        callback=lambda context, option, is_given: False if is_given else None,
        help="Keep the quantized model as it is, even if its results are broken.",
    ),
)


def to_quantize(exported: ExportedProgram, scheme: str | None, **options: Any) -> Quantize | None:
    """Return the `Quantize` that the options describe, with its calibration files loaded."""
    from lowerdeck.cli.samples import load_calls
    from lowerdeck.frontend.aten.importer import import_program
    from lowerdeck.quantize import Quantize

    given = {name: value for name, value in options.items() if value not in (None, (), {})}
    if scheme is None:
        if given:
            flag = next(iter(given)).replace("_", "-").replace("check", "no-check")
            raise click.UsageError(f"--{flag} needs --quantize.")
        return None
    if paths := given.get("calibration"):
        ports = import_program(exported, plugins.converters()).methods["forward"].inputs
        given["calibration"] = load_calls(paths, ports, fill_last=True)
    return Quantize(scheme, **given)
