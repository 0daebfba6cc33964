"""Keeps a command's outputs from overwriting its inputs, or each other."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

Output = tuple[str, Path | None]
"""The option that names a path, and that path if it was given."""


def refuse_overwriting(inputs: Iterable[Path], outputs: Sequence[Output]) -> None:
    """Raise if an output would replace an input or an earlier output, or a folder above one."""
    kept = list(inputs)
    for flag, output in outputs:
        if output is None:
            continue
        replaced = _identity(output)
        for path in kept:
            if replaced in map(_identity, _with_parents(path)):
                raise click.UsageError(
                    f"Writing {output} would overwrite {path}. Name another with {flag}."
                )
        kept.append(output)


def with_contents(paths: Iterable[Path]) -> Iterator[Path]:
    """Yield each path, and everything inside it if it is a folder."""
    for path in paths:
        yield path
        if path.is_dir():
            yield from path.rglob("*")


def _with_parents(path: Path) -> list[Path]:
    real = Path(os.path.realpath(path))
    return [real, *real.parents]


def _identity(path: Path) -> object:
    """Return a key that is equal for all names of one file, through links, `..` or letter case."""
    real = os.path.realpath(path)
    try:
        status = Path(real).stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino
