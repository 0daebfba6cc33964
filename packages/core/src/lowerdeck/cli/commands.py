"""The `lowerdeck` command and its subcommands."""

import json
import warnings
from pathlib import Path
from typing import Any, Literal

import click

from lowerdeck import plugins
from lowerdeck.cli.new_backend import new_backend
from lowerdeck.cli.quantizing import quantize_options, to_quantize
from lowerdeck.errors import LowerdeckError

_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_EXISTING_PATH = click.Path(exists=True, path_type=Path)
_PATH = click.Path(path_type=Path)

_target_option = click.option("--target", "-t", required=True, help="See `lowerdeck targets`.")
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


class _Commands(click.Group):
    """Adds the plugins' commands, and turns our errors into a message and exit status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *plugins.commands(self.commands)})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or plugins.commands(self.commands).get(cmd_name)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            # Where in our code a warning arose is of no use to the command's user.
            warnings.showwarning = lambda text, *_, **__: click.echo(f"Warning: {text}", err=True)
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LowerdeckError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands)
@click.version_option(package_name="lowerdeck")
def main() -> None:
    """Compile PyTorch models for edge hardware."""


main.add_command(new_backend)


@main.command("compile")
@click.argument("model", type=_EXISTING_FILE)
@_target_option
@click.option("--output", "-o", type=_PATH, help="By default, MODEL with the target's suffix.")
@click.option(
    "--optimize", type=click.Choice(["speed", "size"]), default="speed", show_default=True
)
@click.option("--strict", is_flag=True, help="Fail if any operator is left off the target.")
@click.option(
    "--option",
    "-O",
    "options",
    multiple=True,
    metavar="NAME=VALUE",
    help="A setting of the target; `lowerdeck ops` lists them. May be repeated.",
)
@click.option(
    "--verify", is_flag=True, help="Compare with PyTorch, and write the file only if it matches."
)
@click.option("--per-layer", is_flag=True, help="Verify, and list the noise of each layer too.")
@quantize_options
@click.option("--timings", is_flag=True, help="Print the time of each pass.")
@click.option("--dump-to", type=_PATH, help="A folder for the result of each pass.")
@_json_option
def compile_(
    model: Path,
    target: str,
    output: Path | None,
    optimize: Literal["speed", "size"],
    strict: bool,
    options: tuple[str, ...],
    verify: bool,
    per_layer: bool,
    timings: bool,
    dump_to: Path | None,
    as_json: bool,
    **quantizing: Any,
) -> None:
    """Compile MODEL, a .pt2 file from torch.export.save."""
    from lowerdeck.compiler import compile
    from lowerdeck.frontend import to_exported

    output = output or model.with_suffix(
        plugins.find_serializer(plugins.find_target(target)).suffix
    )
    if output.exists() and output.samefile(model):
        raise click.UsageError(
            f"The output would overwrite the model, {model}. Name another with -o."
        )
    if any("=" not in option for option in options):
        raise click.UsageError("Write each --option as NAME=VALUE.")
    settings = dict(option.split("=", 1) for option in options)
    # A plugin's operators must be known to torch before a model that uses them is loaded.
    plugins.converters()
    exported, _ = to_exported(model, None, None, None)
    quantize = to_quantize(exported, **quantizing)
    program = compile(
        exported,
        target=target,
        quantize=quantize,
        optimize=optimize,
        strict=strict,
        options=settings,
        dump_to=dump_to,
    )
    document, sections = program.report.to_dict(), [str(program.report)]
    if timings:
        document["pass_seconds"] = seconds = program.report.pass_seconds
        sections.append(
            _table([(name, f"{value * 1000:.1f} ms") for name, value in seconds.items()])
        )
    result = program.verify(per_layer=per_layer) if verify or per_layer else None
    if result is not None:
        document["verification"] = result.to_dict()
        sections.append(str(result))
    is_right = result is None or result.ok
    if is_right:
        program.save(output)
        sections.append(f"Wrote {output}")
    click.echo(json.dumps(document, indent=2) if as_json else "\n".join(sections))
    if not is_right:
        raise LowerdeckError(
            f"The compiled model does not match PyTorch, so {output} was not written."
        )


@main.command()
@click.argument("file", type=_EXISTING_PATH)
@click.argument("inputs", type=_EXISTING_PATH, nargs=-1)
@click.option("--output", "-o", type=_PATH, help="An .npz file for the outputs.")
@_json_option
def run(file: Path, inputs: tuple[Path, ...], output: Path | None, as_json: bool) -> None:
    """Run a compiled FILE on INPUTS: .npy or .npz files, or folders of them.

    Several samples are run in turn, and their results are stacked. Where FILE is a folder of
    source code, this builds and executes that code.
    """
    from lowerdeck.cli import arrays, files, samples
    from lowerdeck.quantize import ConvertingSession

    if output and output.exists() and any(map(output.samefile, (file, *inputs))):
        raise click.UsageError(f"The output would overwrite {output}. Name another with -o.")
    description = files.describe(file)
    # A file that records the scales of its ends is run on the model's own floats.
    calls = samples.load_calls(inputs, [port.real for port in description.inputs])
    session = ConvertingSession(
        files.find_runner(file, description).open(file), description.inputs, description.outputs
    )
    results = map(arrays.stacked, zip(*map(session.run, calls), strict=True))
    named = {port.name: result for port, result in zip(description.outputs, results, strict=True)}
    if output:
        arrays.save_outputs(output, named)
    click.echo(json.dumps(arrays.as_lists(named)) if as_json else _table(arrays.preview(named)))


@main.command()
@click.argument("file", type=_EXISTING_PATH)
@_json_option
def inspect(file: Path, as_json: bool) -> None:
    """Show what a compiled FILE takes, gives and calls."""
    from lowerdeck.cli import files

    description = files.describe(file)
    click.echo(
        json.dumps(files.to_dict(description), indent=2)
        if as_json
        else _table(files.to_rows(description))
    )


@main.command()
@click.option("--families", is_flag=True, help="Group the targets that share their operators.")
@_json_option
def targets(families: bool, as_json: bool) -> None:
    """List the installed targets."""
    members: dict[str, list[str]] = {}
    summaries = {}
    for name, target in plugins.targets().items():
        members.setdefault(target.family or name, []).append(name)
        summaries[name] = target.summary
    rows = (
        {family: ", ".join(names) for family, names in members.items()} if families else summaries
    )
    text = _table(list(rows.items())) or "No backend is installed."
    click.echo(json.dumps(members if families else summaries, indent=2) if as_json else text)


@main.command()
@_target_option
def ops(target: str) -> None:
    """Print a target's operators and their limits, as Markdown."""
    from lowerdeck.report import operator_page

    chosen = plugins.find_target(target)
    click.echo(operator_page(chosen, plugins.lowerings(chosen)), nl=False)


def _table(rows: Any) -> str:
    from tabulate import tabulate

    return tabulate(rows, tablefmt="plain", disable_numparse=True)
