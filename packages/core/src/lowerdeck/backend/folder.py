"""Saves an artifact that is a folder, atomically, and never over files of the user's."""

import hashlib
import secrets
import shutil
from collections.abc import Iterable
from pathlib import Path

from lowerdeck.backend.destination import writing
from lowerdeck.backend.streamed_files import StreamedFiles
from lowerdeck.errors import LowerdeckError

LISTING = "lowerdeck.sha256"
"""The file that lists each saved file with its hash, in the format of `sha256sum`."""

_NAMES_TO_SHOW = 5


def save_folder(path: Path, files: StreamedFiles) -> None:
    """Write `files`, the contents by relative path. On failure an existing folder is kept."""
    token = secrets.token_hex(8)
    with writing(path) as destination:
        _check_replaceable(path, destination)
        partial, earlier = (destination.with_name(f".{token}.{n}") for n in ("partial", "earlier"))
        partial.mkdir()
        try:
            listing = [
                f"{_write(partial / name, files.pieces(name))}  {name}\n" for name in sorted(files)
            ]
            (partial / LISTING).write_bytes("".join(listing).encode())
            _swap(partial, destination, earlier)
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def _write(path: Path, pieces: Iterable[bytes]) -> str:
    """Write a file, and return its hash."""
    digest = hashlib.sha256()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        for piece in pieces:
            digest.update(piece)
            file.write(piece)
    return digest.hexdigest()


def _swap(partial: Path, destination: Path, earlier: Path) -> None:
    """Move `partial` to `destination`, after moving an existing folder aside to `earlier`.

    No portable system call replaces a folder that is not empty.
    """
    if not destination.exists():
        partial.rename(destination)
        return
    shutil.copymode(destination, partial)
    try:
        destination.rename(earlier)
        partial.rename(destination)
    finally:
        if not destination.exists():
            earlier.rename(destination)
    shutil.rmtree(earlier, ignore_errors=True)


def _check_replaceable(path: Path, destination: Path) -> None:
    """Raise unless `destination` is absent, or is a folder that holds only what Lowerdeck wrote."""
    if not destination.exists():
        return
    if not destination.is_dir():
        raise LowerdeckError(f"Cannot write {path}: it is a file, and the output is a folder.")
    if Path.cwd().is_relative_to(destination):
        raise LowerdeckError(
            f"Cannot write {path}: saving replaces that folder, and the working directory is in "
            "it. Name a folder of its own."
        )
    if foreign := _foreign_files(destination):
        more = len(foreign) - _NAMES_TO_SHOW
        names = ", ".join(foreign[:_NAMES_TO_SHOW]) + (f" and {more} more" if more > 0 else "")
        raise LowerdeckError(
            f"Cannot write {path}: saving replaces that folder, and it has files that Lowerdeck "
            f"did not write, or that were edited since: {names}. Move them out, or name another "
            "folder."
        )


def _foreign_files(folder: Path) -> list[str]:
    """Return the files in `folder` that its listing lacks, or that were edited since."""
    listing = folder / LISTING
    text = listing.read_text("utf-8-sig", errors="replace") if listing.is_file() else ""
    digests = {name: digest for digest, _, name in (n.partition("  ") for n in text.splitlines())}

    def is_ours(name: str, entry: Path) -> bool:
        if entry.is_symlink():
            return False
        if entry.is_dir() or entry == listing:
            return True
        return name in digests and _has_digest(entry, digests[name])

    entries = {entry.relative_to(folder).as_posix(): entry for entry in folder.rglob("*")}
    return sorted(name for name, entry in entries.items() if not is_ours(name, entry))


def _has_digest(path: Path, expected: str) -> bool:
    """Return whether a file has a hash, as it is or with its line endings changed back to LF.

    Version control may have changed the line endings, which is no edit.
    """
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() == expected:
            return True
        file.seek(0)
        digest = hashlib.sha256()
        for line in file:
            digest.update(line.replace(b"\r\n", b"\n"))
    return digest.hexdigest() == expected
