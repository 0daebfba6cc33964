"""Writes a new backend's package from the files in `backend_template`."""

import re
import shutil
from importlib import metadata
from pathlib import Path
from string import Template

import click
from packaging.version import Version

from lowerdeck import hookspecs, plugins
from lowerdeck.errors import LowerdeckError

_TEMPLATE = Path(__file__).with_name("backend_template")


@click.command("new-backend")
@click.argument("name")
@click.option(
    "--output",
    "-o",
    type=click.Path(path_type=Path),
    help="The folder to create. By default, lowerdeck-NAME.",
)
def new_backend(name: str, output: Path | None) -> None:
    """Write a small working backend, whose target is NAME."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([-_][a-z0-9]+)*", name):
        raise click.UsageError(
            f"{name!r} cannot name a package. Use lower-case letters and digits, with single "
            "hyphens between them, as in acme-npu."
        )
    folder, package = output or Path(f"lowerdeck-{name}"), f"lowerdeck_{name.replace('-', '_')}"
    if name in plugins.targets() or any(metadata.distributions(name=package)):
        raise LowerdeckError(f"An installed backend already has the name `{name}`. Choose another.")
    if folder.exists():
        raise LowerdeckError(f"{folder} already exists. Remove it, or name another folder with -o.")
    core = Version(metadata.version("lowerdeck"))
    fields = {
        "name": name,
        "package": package,
        "interface": hookspecs.INTERFACES[-1],
        "core_versions": f">={core.major}.{core.minor},<{core.major + 1}",
    }
    try:
        for source in _TEMPLATE.rglob("*.in"):
            parts = source.relative_to(_TEMPLATE).with_suffix("").parts
            destination = folder.joinpath(*(package if p == "package" else p for p in parts))
            destination.parent.mkdir(parents=True, exist_ok=True)
            text = Template(source.read_text(encoding="utf-8")).substitute(fields)
            destination.write_text(text, encoding="utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)
        raise LowerdeckError(f"Cannot write {folder}: {error.strerror}.") from error
    click.echo(f'Wrote {folder}. In it, run `pip install -e ".[test]"` and then `pytest`.')
