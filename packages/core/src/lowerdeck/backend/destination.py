"""Turns what the system says against writing somewhere into an error that gives the way out."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lowerdeck.errors import LowerdeckError

_WAYS_OUT = {
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ELOOP: "Remove the link that leads back to itself, or choose another name.",
}
_USUAL_WAY_OUT = "Choose a folder that exists, is writable and has room."


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Give the place that `path` leads to, and explain any `OSError` of the block."""
    try:
        destination = Path(os.path.realpath(path))
    except ValueError as error:
        raise LowerdeckError(
            f"Cannot write {str(path)!r}: {error}. Choose another name."
        ) from error
    try:
        # `Path.exists` would hide a loop of links.
        with suppress(FileNotFoundError):
            destination.stat()
        yield destination
    except OSError as error:
        way_out = _WAYS_OUT.get(error.errno or 0, _USUAL_WAY_OUT)
        raise LowerdeckError(f"Cannot write {path}: {error.strerror}. {way_out}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole, or else leaves no trace."""
    with writing(path) as destination:
        if destination.exists() and not destination.is_file():
            raise LowerdeckError(f"Cannot write {path}: it is a folder or a device. Name a file.")
        partial = destination.with_name(f".{secrets.token_hex(8)}.partial")
        try:
            with partial.open("xb") as file:
                yield file
            if destination.exists():
                shutil.copymode(destination, partial)
            partial.replace(destination)
        finally:
            partial.unlink(missing_ok=True)
