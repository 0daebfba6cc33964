"""The settings that a benchmark suite takes, and the results that it returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tabulate import tabulate

Row = Mapping[str, str]


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    """The names of the zoo models to measure. A suite leaves out those that do not suit it."""
    folder: Path
    """A temporary folder for Lowerdeck's files."""
    peer_folder: Path
    """The folder for the peers' files and figures. What is already there is not measured again."""
    seconds: float
    """How long to time each set of files."""


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Row]

    def __str__(self) -> str:
        body = tabulate(self.rows, headers="keys", tablefmt="github", disable_numparse=True)
        return f"**{self.title}**\n\n{body}"


@dataclass(frozen=True)
class Results:
    tables: Sequence[Table]
    targets: Sequence[Row] = ()
    """Rows from `at_least` and `at_most`. `./dev bench` prints them, and the docs do not."""
    headline: str = ""
    """A summary of the tables for the README."""


Measure = Callable[[Settings], Results]


def at_least(figure: str, value: float, target: float) -> Row:
    """Return the row that says whether a figure reaches its lower limit."""
    return _target_row(figure, value, f"≥ {target:g}", value >= target)


def at_most(figure: str, value: float, target: float) -> Row:
    """Return the row that says whether a figure stays within its upper limit."""
    return _target_row(figure, value, f"≤ {target:g}", value <= target)


def _target_row(figure: str, value: float, target: str, is_met: bool) -> Row:
    verdict = "met" if is_met else "**missed**"
    return {"Figure": figure, "Value": f"{value:.5g}", "Target": target, "Verdict": verdict}


def megabytes(size: float) -> str:
    return f"{size / 1e6:.2f}"


def span(values: Iterable[float], spec: str = ".2f") -> str:
    """Format the least and the greatest of the values, as in "0.98 to 2.53"."""
    ordered = sorted(values)
    return f"{ordered[0]:{spec}} to {ordered[-1]:{spec}}"
