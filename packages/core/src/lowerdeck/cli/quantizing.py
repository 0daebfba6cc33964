"""The options of `lowerdeck compile` that ask for quantization."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from lowerdeck import plugins

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from lowerdeck.quantize import Quantize

Command = TypeVar("Command", bound=Callable[..., Any])


def _pairs(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    if any("=" not in item for item in given):
        raise click.BadParameter("write it as LAYER=SCHEME, such as head=float.")
    return dict(item.rsplit("=", 1) for item in given)


_OPTIONS = [
    click.option(
        "--quantize",
        "scheme",
        metavar="SCHEME",
        help="int8, uint8, int16x8, dynamic-int8, dynamic-int4 or fp16, as the target has.",
    ),
    click.option(
        "--calibration",
        type=click.Path(exists=True, path_type=Path),
        multiple=True,
        help="Typical inputs: a .npy or .npz file, or a folder of them. May be repeated.",
    ),
    click.option(
        "--ranges",
        type=click.Choice(["mse", "minmax", "percentile"]),
        help="How ranges are chosen.  [default: mse]",
    ),
    click.option("--percentile", type=float, help="For --ranges percentile.  [default: 99.99]"),
    click.option(
        "--precision",
        metavar="LAYER=SCHEME",
        multiple=True,
        callback=_pairs,
        help="Give a module path or an operator another scheme, or float. May be repeated.",
    ),
    click.option(
        "--snr-goal",
        type=float,
        metavar="DB",
        help="Raise the fewest layers in precision that give every output this signal to noise.",
    ),
    click.option(
        "--io",
        type=click.Choice(["float", "int8", "uint8", "int16"]),
        help="The type of the inputs and outputs that are float in the model.",
    ),
]


def quantize_options(command: Command) -> Command:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def to_quantize(exported: ExportedProgram, scheme: str | None, **options: Any) -> Quantize | None:
    from lowerdeck.cli.samples import load_calls
    from lowerdeck.frontend.aten.importer import import_program
    from lowerdeck.quantize import Quantize

    given = {name: value for name, value in options.items() if value not in (None, (), {})}
    if scheme is None:
        if given:
            raise click.UsageError(f"--{next(iter(given)).replace('_', '-')} needs --quantize.")
        return None
    if paths := given.get("calibration"):
        ports = import_program(exported, plugins.converters()).methods["forward"].inputs
        given["calibration"] = load_calls(paths, ports, fill_last=True)
    return Quantize(scheme, **given)
