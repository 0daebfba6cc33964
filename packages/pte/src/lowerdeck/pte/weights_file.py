"""The `.ptd` format, `FT01`, which holds a program's weights in a separate file."""

import struct
from pathlib import Path
from typing import Any

import click

from lowerdeck.backend import (
    CHECKSUM_BYTES,
    Description,
    Option,
    align,
    flatbuffer,
    seal,
    verify_checksum,
)
from lowerdeck.backend.flatbuffer import I8, I32, STRING, U8, U32, U64, Table, Vector
from lowerdeck.errors import FormatError
from lowerdeck.pte import schema
from lowerdeck.pte.data import ALIGNMENT, OVERREAD_BYTES, DataSegments

SEPARATE_WEIGHTS = Option(
    "separate_weights",
    click.BOOL,
    "Save the weights as a `.ptd` file beside the `.pte`, under the same name.",
    default=False,
)
"""The option `separate_weights`, for a target to list if its delegate can read a `.ptd` file."""

_HEADER_MAGIC = b"FH01"
_HEADER = struct.Struct("<4sIQQQQ")
"""The magic, the header's size, and the start and size of the flatbuffer and of the segments."""
_CHECKSUM_OFFSET = schema.HEADER_OFFSET + _HEADER.size
_LAYOUT = Table(scalar_type=I8, sizes=Vector(I32), dim_order=Vector(U8))
_ROOT = Table(
    version=U32,
    segments=Vector(Table(offset=U64, size=U64)),
    named_data=Vector(Table(key=STRING, segment=U32, layout=_LAYOUT)),
)


def write_weights(data: DataSegments) -> list[bytes | memoryview]:
    """Return the chunks of the `.ptd` file that holds the named constants of `data`."""
    chunks: list[bytes | memoryview] = []
    segments: list[dict[str, int]] = []
    entries: list[dict[str, Any]] = []
    segment_of: dict[int, int] = {}
    end = 0
    for key, content, layout in data.weights():
        if id(content) not in segment_of:
            segment_of[id(content)] = len(segments)
            size = align(len(content) + OVERREAD_BYTES, ALIGNMENT)
            segments.append({"offset": end, "size": size})
            chunks += [content, bytes(size - len(content))]
            end += size
        entry = {"key": key, "segment": segment_of[id(content)]}
        entries.append({**entry, "layout": layout} if layout else entry)
    tables = {"segments": segments, "named_data": entries}
    head = flatbuffer.write(_ROOT, tables, schema.WEIGHTS_IDENTIFIER, _HEADER.size + CHECKSUM_BYTES)
    start = align(len(head), schema.SEGMENT_ALIGNMENT)
    sizes = _HEADER.size, _CHECKSUM_OFFSET, len(head) - _CHECKSUM_OFFSET, start, end
    _HEADER.pack_into(head, schema.HEADER_OFFSET, _HEADER_MAGIC, *sizes)
    head += bytes(start - len(head))
    seal(head, _CHECKSUM_OFFSET, chunks)
    return [memoryview(head), *chunks]


def find_weights(program: Path, description: Description) -> Path | None:
    """Return the `.ptd` beside a program after verifying it, or None if the program needs none."""
    if not description.companions:
        return None
    path = program.with_suffix(schema.WEIGHTS_SUFFIX)
    try:
        verify_checksum(path, _CHECKSUM_OFFSET)
    except (OSError, FormatError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise FormatError(
            f"{program} keeps its weights in {path}, which cannot be read: {cause}. Copy both "
            "files, and keep their names equal but for the suffix."
        ) from error
    return path
