"""The commands that compile a model: `compile` and `profile`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import click

from lowerdeck import plugins
from lowerdeck.cli.formats import format_suffixes, output_path
from lowerdeck.cli.options import EXISTING_FILE, PATH, combined, json_option, table, target_option
from lowerdeck.cli.overwriting import refuse_overwriting
from lowerdeck.cli.quantizing import quantize_options, to_quantize
from lowerdeck.cli.verifying import dataset_options, metric_files, to_dataset
from lowerdeck.errors import LowerdeckError

if TYPE_CHECKING:
    from lowerdeck.program import Program

_model_options = combined(
    click.argument("models", type=EXISTING_FILE, nargs=-1, required=True, metavar="MODEL..."),
    target_option,
    click.option(
        "--optimize", type=click.Choice(["speed", "size"]), default="speed", show_default=True
    ),
    click.option("--strict", is_flag=True, help="Fail if any operator is left off the target."),
    click.option(
        "--option",
        "-O",
        "options",
        multiple=True,
        metavar="NAME=VALUE",
        help="A setting of the target; `lowerdeck ops` lists them. May be repeated.",
    ),
    quantize_options,
    click.option("--report", type=PATH, help="An HTML page of placement, time, memory and noise."),
    click.option("--dump-to", type=PATH, help="A folder for the result of each pass."),
    json_option,
)


@click.command("compile")
@_model_options
@click.option("--output", "-o", type=PATH, help="By default, MODEL with the target's suffix.")
@click.option(
    "--verify", is_flag=True, help="Compare with PyTorch, and write the file only if it matches."
)
@dataset_options
@click.option("--per-layer", is_flag=True, help="Verify, and list the noise of each layer too.")
@click.option("--timings", is_flag=True, help="Print the time of each pass.")
def compile_(
    models: tuple[Path, ...],
    target: str,
    output: Path | None,
    report: Path | None,
    verify: bool,
    verify_on: tuple[Path, ...],
    labels: tuple[Path, ...],
    metric: str | None,
    per_layer: bool,
    timings: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compile MODEL, a .pt2 file from torch.export.save.

    Several MODELs become the methods of one file, each named after its file without the suffix.
    """
    chosen_format = _parsed(settings["options"]).get("format")
    output = output_path(plugins.find_target(target), chosen_format, output, models[0])
    inputs = [*models, *verify_on, *labels, *metric_files(metric)]
    _refuse_overwriting(inputs, [output], report, settings)
    # The data is read first, so that a mistake in it does not cost a compile.
    data = to_dataset(models, verify_on, labels, metric)
    program = _compile(models, target, **settings)
    # Only the compiled program knows which further files it writes beside the output.
    _refuse_overwriting(inputs, program._artifact.paths(output), report, settings)
    document, sections = program.report.to_dict(), [str(program.report)]
    if timings:
        document["pass_seconds"] = seconds = program.report.pass_seconds
        sections.append(
            table([(name, f"{value * 1000:.1f} ms") for name, value in seconds.items()])
        )
    result = None
    if verify or per_layer or data:
        result = program.verify(*filter(None, [data]), per_layer=per_layer)
        document["verification"] = result.to_dict()
        sections.append(str(result))
    # The report is written even if verification fails, as it is most useful then.
    if report:
        program.save_report(report)
        sections.append(f"Wrote {report}")
    matches_torch = result is None or result.ok
    if matches_torch:
        program.save(output)
        sections.append(f"Wrote {output}")
    click.echo(json.dumps(document, indent=2) if as_json else "\n".join(sections))
    if not matches_torch:
        raise LowerdeckError(
            f"The compiled model does not match PyTorch, so {output} was not written."
        )


@click.command()
@_model_options
def profile(
    models: tuple[Path, ...], target: str, report: Path | None, as_json: bool, **settings: Any
) -> None:
    """Compile MODEL, a .pt2 file, and show what each of its layers costs on its example inputs.

    Time is measured where the target's runtime runs on this machine; elsewhere cycles are
    estimated. A compiled file has no layer names, so give the .pt2 file and the options again.
    """
    _refuse_overwriting(models, [], report, settings)
    program = _compile(models, target, **settings)
    profiles = {name: method.profile() for name, method in program.methods.items()}
    if report:
        program.save_report(report)
    if len(profiles) == 1:
        (only,) = profiles.values()
        document, text = only.to_dict(), str(only)
    else:
        document = {name: each.to_dict() for name, each in profiles.items()}
        text = "\n\n".join(f"{name}: {each}" for name, each in profiles.items())
    click.echo(json.dumps(document, indent=2) if as_json else text)


def _refuse_overwriting(
    read: Sequence[Path], outputs: Sequence[Path], report: Path | None, settings: dict[str, Any]
) -> None:
    from lowerdeck.cli.samples import sample_files

    inputs, dump_to = [*sample_files([*read, *settings["calibration"]])], settings["dump_to"]
    # Dumps are added to their folder, and replace only the dumps of an earlier compile.
    dumps = dump_to.glob("[0-9][0-9]-*.txt") if dump_to else ()
    refuse_overwriting(inputs, [("--dump-to", dump) for dump in dumps])
    written = [("--report", report), *(("-o", output) for output in outputs)]
    refuse_overwriting([*inputs, *filter(None, [dump_to])], written)


def _parsed(options: Sequence[str]) -> dict[str, str]:
    if any("=" not in option for option in options):
        raise click.UsageError("Write each --option as NAME=VALUE.")
    return dict(option.split("=", 1) for option in options)


def _compile(
    paths: tuple[Path, ...],
    target: str,
    optimize: Literal["speed", "size"],
    strict: bool,
    options: tuple[str, ...],
    dump_to: Path | None,
    **quantizing: Any,
) -> Program:
    from lowerdeck.compiler import compile
    from lowerdeck.frontend.capture.pt2_files import load_program

    settings = _parsed(options)
    if len({path.stem for path in paths}) < len(paths):
        raise click.UsageError("Each MODEL names a method, so their file names must differ.")
    if len(paths) > 1 and quantizing["calibration"]:
        raise click.UsageError("Several methods can be calibrated only from Python.")
    suffixes = format_suffixes(plugins.find_target(target)).values()
    for path in paths:
        if path.suffix in suffixes:
            raise click.UsageError(
                f"{path} is compiled already. Give the .pt2 file that it came from."
            )
    # A plugin's operators must be known to torch before a model that uses them is loaded.
    plugins.converters()
    methods = {path.stem: load_program(path) for path in paths}
    first = methods[paths[0].stem]
    return compile(
        methods if len(paths) > 1 else first,
        target=target,
        quantize=to_quantize(first, **quantizing),
        optimize=optimize,
        strict=strict,
        options=settings,
        dump_to=dump_to,
    )
