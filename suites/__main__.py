"""The suites' command line."""

import itertools
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import click

from benchmarks.processes import prepare_process
from suites import architectures, executorch_operators, opinfo, outcomes
from suites.case import Case
from suites.flows import PEER, judge


@dataclass(frozen=True)
class _Suite:
    cases: Callable[[], Iterator[Case]]
    flows: tuple[str, ...]


_SUITES = {
    "opinfo": _Suite(opinfo.cases, opinfo.FLOWS),
    "executorch-operators": _Suite(executorch_operators.cases, ("xnnpack",)),
    "architectures": _Suite(architectures.cases, ("xnnpack", "tosa", "litert", "tflite-micro")),
}


@click.command()
@click.argument("suite", type=click.Choice(list(_SUITES)))
@click.option(
    "--flow",
    "flows",
    multiple=True,
    help=f"A target, `target:scheme`, or `{PEER}`, in place of the suite's own. May be repeated.",
)
@click.option("--only", default="", metavar="PATTERN", help="Take the cases whose names match.")
@click.option(
    "--every", type=click.IntRange(min=1), default=1, metavar="N", help="Take every Nth case."
)
@click.option("--verbose", is_flag=True, help="Print each refusal and fallback too.")
def main(suite: str, flows: tuple[str, ...], only: str, every: int, verbose: bool) -> None:
    """Run a suite and print Markdown tables. Exits with 1 if Lowerdeck is wrong or crashes."""
    prepare_process()
    chosen = _SUITES[suite]
    matching = (case for case in chosen.cases() if re.search(only, case.name))
    shown = set(outcomes.Outcome) - {outcomes.Outcome.WHOLE} if verbose else outcomes.FAULTS
    results = []
    for case in itertools.islice(matching, None, None, every):
        for result in judge(case, flows or chosen.flows):
            results.append(result)
            if result.outcome in shown:
                heading = f"{result.case} on {result.flow}: {result.outcome.value}."
                click.echo(f"{heading} {result.detail}", err=True)
    if not results:
        raise click.UsageError(f"No case of {suite} matches {only!r}.")
    tables = outcomes.summary(suite, results), outcomes.refusals(results)
    click.echo("\n\n".join(str(table) for table in tables if table.rows))
    sys.exit(any(each.outcome in outcomes.FAULTS and each.flow != PEER for each in results))


if __name__ == "__main__":
    main(prog_name="python -m suites")
