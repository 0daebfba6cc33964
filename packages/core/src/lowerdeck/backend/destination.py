"""Writes a file atomically, and turns a failure to write into an error that says what to do."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from lowerdeck.errors import LowerdeckError

_ADVICE = {
    errno.ENAMETOOLONG: "Choose a shorter name.",
    errno.ELOOP: "Remove the link that leads back to itself, or choose another name.",
}
_DEFAULT_ADVICE = "Choose a folder that exists, is writable and has room."


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Yield `path` with its links resolved, and turn an `OSError` into a `LowerdeckError`."""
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
        advice = _ADVICE.get(error.errno or 0, _DEFAULT_ADVICE)
        raise LowerdeckError(f"Cannot write {path}: {error.strerror}. {advice}") from error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` if the block succeeds, and else is deleted."""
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
