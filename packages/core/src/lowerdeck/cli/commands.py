"""The `lowerdeck` command and its subcommands."""

import json
import warnings
from pathlib import Path
from typing import Any

import click

from lowerdeck import plugins
from lowerdeck.cli.compiling import compile_, profile
from lowerdeck.cli.new_backend import new_backend
from lowerdeck.cli.options import EXISTING_PATH, PATH, json_option, table, target_option
from lowerdeck.cli.overwriting import refuse_overwriting
from lowerdeck.errors import LowerdeckError


class _Commands(click.Group):
    """The command group. It adds plugins' commands, and turns errors into exit status 1."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*self.commands, *plugins.commands(self.commands)})

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self.commands.get(cmd_name) or plugins.commands(self.commands).get(cmd_name)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            # A warning's location in Lowerdeck's source is of no use to the command's user.
            warnings.showwarning = lambda text, *_, **__: click.echo(f"Warning: {text}", err=True)
            return super().main(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LowerdeckError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            # Click exits quietly when the reader of its output has closed the pipe.
            raise
        except OSError as error:
            subject = f"Cannot use {error.filename}: " if error.filename else ""
            raise click.ClickException(f"{subject}{error.strerror or error}.") from error


@click.group(cls=_Commands)
@click.version_option(package_name="lowerdeck")
def main() -> None:
    """Compile PyTorch models for edge hardware."""


for command in (compile_, profile, new_backend):
    main.add_command(command)


@main.command()
@click.argument("file", type=EXISTING_PATH)
@click.argument("inputs", type=EXISTING_PATH, nargs=-1)
@click.option("--output", "-o", type=PATH, help="An .npz file for the outputs.")
@click.option("--method", "-m", help="The method to run. By default, forward or else the first.")
@json_option
def run(
    file: Path, inputs: tuple[Path, ...], output: Path | None, method: str | None, as_json: bool
) -> None:
    """Run a compiled FILE on INPUTS: .npy or .npz files, or folders of them.

    Several samples are run in turn, and their results are stacked. Where FILE is a folder of
    source code, this builds and executes that code.
    """
    from lowerdeck.cli import arrays, files, samples
    from lowerdeck.quantize import ConvertingSession

    description = files.describe(file)
    read = [*files.parts_of(file, description), *samples.sample_files(inputs)]
    refuse_overwriting(read, [("-o", output)])
    ports, result_ports = files.ports_of(description, method)
    if description.takes_stored_integers and samples.hold_only_integers(inputs):
        ports, result_ports = ([port.stored for port in side] for side in (ports, result_ports))
    calls = samples.load_calls(inputs, [port.real for port in ports])
    runner = files.find_runner(file, description)
    opened = runner.sessions(file)[method] if method else runner.open(file)
    session = ConvertingSession(opened, ports, result_ports)
    results = map(arrays.stacked, zip(*map(session.run, calls), strict=True))
    named = {port.name: result for port, result in zip(result_ports, results, strict=True)}
    if output:
        arrays.save_outputs(output, named)
    click.echo(json.dumps(arrays.as_lists(named)) if as_json else table(arrays.preview(named)))


@main.command()
@click.argument("file", type=EXISTING_PATH)
@json_option
def inspect(file: Path, as_json: bool) -> None:
    """Show the inputs, outputs, memory and calls of a compiled FILE."""
    from lowerdeck.cli import files

    description = files.describe(file)
    click.echo(
        json.dumps(files.to_dict(description), indent=2)
        if as_json
        else table(files.to_rows(description))
    )


@main.command()
@click.option("--families", is_flag=True, help="Group the targets that share their operators.")
@json_option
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
    text = table(list(rows.items())) or "No backend is installed."
    click.echo(json.dumps(members if families else summaries, indent=2) if as_json else text)


@main.command()
@target_option
def ops(target: str) -> None:
    """Print a target's operators and their limits, as Markdown."""
    from lowerdeck.report import operator_page

    chosen = plugins.find_target(target)
    click.echo(operator_page(chosen, plugins.lowerings(chosen)), nl=False)
