"""`./dev figures`: measures the figures of docs/benchmarks.md and the README, and writes them."""

import tempfile
import time
import traceback
from pathlib import Path

import click

from benchmarks import machine
from benchmarks.catalog import SUITES
from benchmarks.pages import write_figures
from benchmarks.processes import prepare_process
from benchmarks.saved_run import SavedRun
from benchmarks.suite import Settings

_RUN_FOLDER = Path("build/figures")
_SECONDS = 1.5


@click.command(epilog=f"The suites are: {', '.join(SUITES)}.")
@click.argument("suites", type=click.Choice(list(SUITES)), nargs=-1, metavar="[SUITE]...")
@click.option("--restart", is_flag=True, help="Discard the saved results of an unfinished run.")
def main(suites: tuple[str, ...], restart: bool) -> None:
    """Measure the figures in the docs, and rewrite their tables. Keep the machine idle meanwhile.

    An unfinished run resumes, and after a finished one a new run starts. Named suites are measured
    again as part of the last run.
    """
    run = SavedRun(_RUN_FOLDER, machine.description())
    if restart or (not suites and all(map(run.load, SUITES))):
        run.restart()
    names = suites or [name for name in SUITES if not run.load(name)]
    if kept := [name for name in SUITES if name not in names and run.load(name)]:
        click.echo(f"Keeping the results of {' to '.join(run.dates())} for: {', '.join(kept)}")

    failed = []
    with tempfile.TemporaryDirectory(prefix="lowerdeck-figures-") as folder:
        for name in names:
            click.echo(f"Measuring {name}")
            suite, start = SUITES[name], time.perf_counter()
            settings = Settings(suite.page_models, Path(folder), run.peer_folder, _SECONDS)
            try:
                run.save(name, (suite.measure_for_page or suite.measure)(settings))
            except Exception:
                traceback.print_exc()
                failed.append(name)
            else:
                write_figures(Path(), run, list(SUITES))
                click.echo(f"Wrote {name}, after {time.perf_counter() - start:.0f} s")
    if failed:
        raise click.ClickException(f"These suites failed: {', '.join(failed)}.")


if __name__ == "__main__":
    prepare_process()
    main(prog_name="./dev figures")
