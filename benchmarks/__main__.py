"""`./dev bench`: prints each suite's figures, and whether they meet their targets."""

import tempfile
from pathlib import Path

import click

from benchmarks import machine
from benchmarks.catalog import SUITES
from benchmarks.processes import prepare_process
from benchmarks.suite import Settings, Table
from models.zoo import ZOO


@click.command()
@click.argument("models", type=click.Choice(list(ZOO)), nargs=-1, metavar="[MODEL]...")
@click.option(
    "--suite",
    "suites",
    type=click.Choice(list(SUITES)),
    multiple=True,
    help="Run only this suite. May be repeated.",
)
@click.option(
    "--peer-cache",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder that keeps the peers' files and compile times between runs.",
)
@click.option(
    "--seconds",
    type=click.FloatRange(min=0),
    default=3.0,
    show_default=True,
    help="How long to time each model at each thread count.",
)
def main(
    models: tuple[str, ...], suites: tuple[str, ...], peer_cache: Path | None, seconds: float
) -> None:
    """Measure the named zoo models, or everything, and print Markdown tables."""
    prepare_process()
    for subject, fact in machine.description().items():
        click.echo(f"{subject}: {fact}")
    if peer_cache:
        peer_cache.mkdir(parents=True, exist_ok=True)
    applicable = [name for name, suite in SUITES.items() if suite.page_models or not models]
    with tempfile.TemporaryDirectory(prefix="lowerdeck-bench-") as folder:
        settings = Settings(models or tuple(ZOO), Path(folder), peer_cache or Path(folder), seconds)
        for name in suites or applicable:
            results = SUITES[name].measure(settings)
            for table in (*results.tables, Table(f"Targets of {name}", results.targets)):
                if table.rows:
                    click.echo(f"\n{table}")


if __name__ == "__main__":
    main(prog_name="./dev bench")
