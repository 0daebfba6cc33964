"""The files of a folder, some of whose text is too large to hold in memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol


class Stream(Protocol):
    """A part of a file that is generated in pieces each time that it is read."""

    def __len__(self) -> int:
        """Return the total size of the pieces, in bytes."""

    def __iter__(self) -> Iterator[bytes]:
        """Generate the pieces in order."""


class StreamedFiles(Mapping[str, bytes]):
    """A value for `Artifact.files` that is saved piece by piece, so no file is ever held whole.

    `parts` has each file's consecutive parts, by relative path. A part is either bytes, or an
    object that yields bytes when iterated and whose `len` is their total size.
    """

    def __init__(self, parts: Mapping[str, Sequence[bytes | Stream]]) -> None:
        self._parts = parts

    @classmethod
    def of(cls, files: Mapping[str, bytes]) -> "StreamedFiles":
        """Return any folder's files in this form."""
        return files if isinstance(files, cls) else cls({name: [files[name]] for name in files})

    @property
    def size(self) -> int:
        """The total size of all files, in bytes."""
        return sum(len(part) for parts in self._parts.values() for part in parts)

    def pieces(self, name: str) -> Iterator[bytes]:
        """Yield the contents of one file in pieces."""
        for part in self._parts[name]:
            yield from [part] if isinstance(part, bytes) else part

    def __getitem__(self, name: str) -> bytes:
        return b"".join(self.pieces(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)
