"""What a benchmark suite takes and gives. A new suite is a module and a row in `SUITES`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import click
from tabulate import tabulate


@dataclass(frozen=True)
class Settings:
    models: Sequence[str]
    folder: Path
    """For the files of this run."""
    peer_cache: Path | None
    seconds: float
    """How long to time each model."""


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[Mapping[str, str]]

    def __str__(self) -> str:
        body = tabulate(self.rows, headers="keys", tablefmt="github", disable_numparse=True)
        return f"### {self.title}\n\n{body}"


Suite = Callable[[Settings], Iterable[Table]]


def at_least(value: float, target: float) -> str:
    return f"≥ {target:g}: {_verdict(value >= target)}"


def at_most(value: float, target: float) -> str:
    return f"≤ {target:g}: {_verdict(value <= target)}"


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def megabytes(size: int) -> str:
    return f"{size / 1e6:.2f}"


def with_progress(names: Sequence[str], label: str) -> Iterator[str]:
    with click.progressbar(names, label=label, item_show_func=lambda x: x, file=sys.stderr) as bar:
        yield from bar
