"""A length and a checksum inside a file, so that damage is found before a runtime reads it.

A format reserves `CHECKSUM_BYTES` for them, at a position that its other readers skip.
"""

import struct
from collections.abc import Iterable
from pathlib import Path

import xxhash

from lowerdeck.errors import FormatError

_MAGIC = b"LWDSEAL1"
_RECORD = struct.Struct("<8sQQ")
"""A magic string, the length of the file, and the hash of all its bytes but this record."""
_CHUNK_BYTES = 1 << 22

CHECKSUM_BYTES = _RECORD.size
"""The number of bytes that a format must reserve for `seal` to write."""


def seal(head: bytearray, position: int, rest: Iterable[bytes | memoryview] = ()) -> None:
    """Add a checksum to a file whose contents are final: `head`, followed by `rest`.

    The checksum and the file's length overwrite `CHECKSUM_BYTES` of `head`, starting at `position`.
    """
    digest, length = xxhash.xxh3_64(head[:position]), position + CHECKSUM_BYTES
    for part in (memoryview(head)[position + CHECKSUM_BYTES :], *rest):
        digest.update(part)
        length += len(part)
    _RECORD.pack_into(head, position, _MAGIC, length, digest.intdigest())


def verify_checksum(path: Path, position: int) -> None:
    """Raise a `FormatError` if a file does not match the checksum that `seal` put at `position`.

    A file without a checksum, such as one that another program wrote, passes.
    """
    with path.open("rb") as file:
        digest, stored = xxhash.xxh3_64(file.read(position)), file.read(CHECKSUM_BYTES)
        if len(stored) < CHECKSUM_BYTES or not stored.startswith(_MAGIC):
            return
        _, length, expected = _RECORD.unpack(stored)
        if (size := path.stat().st_size) < length:
            raise FormatError(f"it is truncated, with {size} of {length} bytes")
        for start in range(file.tell(), length, _CHUNK_BYTES):
            digest.update(file.read(min(_CHUNK_BYTES, length - start)))
    if digest.intdigest() != expected:
        raise FormatError("it is corrupt: its checksum does not match")
