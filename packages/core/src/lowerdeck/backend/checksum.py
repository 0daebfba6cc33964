"""A length and a checksum inside a file, so that damage is found before a runtime reads it.

A format keeps `SEAL_BYTES` free at some place that its other readers skip.
"""

import struct
from collections.abc import Iterable
from pathlib import Path

import xxhash

from lowerdeck.errors import FormatError

_MARK = b"LWDSEAL1"
_SEAL = struct.Struct("<8sQQ")
"""The mark, the length of the file, and the digest of all its other bytes."""
_CHUNK_BYTES = 1 << 22

SEAL_BYTES = _SEAL.size


def seal(head: bytearray, position: int, rest: Iterable[bytes | memoryview] = ()) -> None:
    """Write the seal into the first part of a file, once all of its parts are final."""
    digest, length = xxhash.xxh3_64(head[:position]), position + SEAL_BYTES
    for part in (memoryview(head)[position + SEAL_BYTES :], *rest):
        digest.update(part)
        length += len(part)
    _SEAL.pack_into(head, position, _MARK, length, digest.intdigest())


def check_seal(path: Path, position: int) -> None:
    """Raise if the file has a seal and no longer matches it. Other programs' files have none."""
    with path.open("rb") as file:
        digest, stored = xxhash.xxh3_64(file.read(position)), file.read(SEAL_BYTES)
        if len(stored) < SEAL_BYTES or not stored.startswith(_MARK):
            return
        _, length, expected = _SEAL.unpack(stored)
        if (size := path.stat().st_size) < length:
            raise FormatError(f"it is truncated, with {size} of {length} bytes")
        for start in range(file.tell(), length, _CHUNK_BYTES):
            digest.update(file.read(min(_CHUNK_BYTES, length - start)))
    if digest.intdigest() != expected:
        raise FormatError("it is corrupt: its checksum does not match")
