"""Keeps a command's outputs from taking the place of its inputs, or of each other."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import click

Output = tuple[str, Path | None]
"""The option that names a path, and that path if it was given."""


def refuse_overwriting(inputs: Iterable[Path], outputs: Sequence[Output]) -> None:
    """An output may be a folder, which is replaced with all that it holds."""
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
    """Each path, and for a folder, everything in it."""
    for path in paths:
        yield path
        if path.is_dir():
            yield from path.rglob("*")


def _with_parents(path: Path) -> list[Path]:
    real = Path(os.path.realpath(path))
    return [real, *real.parents]


def _identity(path: Path) -> object:
    """Equal for all names of one file: links, `..`, and the other case where case is ignored."""
    real = os.path.realpath(path)
    try:
        status = Path(real).stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino
