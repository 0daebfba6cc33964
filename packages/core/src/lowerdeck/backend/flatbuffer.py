"""Writes and reads FlatBuffers whose schema is declared as data, with no generated code.

A schema is a `Table` of fields. A table's value is a dict, in which a missing field takes the
format's default. A vector's value is a sequence, and a union's is a pair of the member's name and
that member's value. The `flatbuffers` package does the encoding and decoding.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import flatbuffers
import numpy as np
import xxhash
from flatbuffers import number_types

from lowerdeck import limits
from lowerdeck.errors import FormatError, UnsupportedError

__all__ = [
    "ALIGNED_BYTES",
    "BOOL",
    "BYTES",
    "F32",
    "F64",
    "I8",
    "I16",
    "I32",
    "I64",
    "SHARED_BYTES",
    "STRING",
    "U8",
    "U16",
    "U32",
    "U64",
    "Table",
    "Union",
    "Vector",
    "read",
    "write",
]

BOOL = number_types.BoolFlags
"""The kind of a boolean field."""
I8, U8 = number_types.Int8Flags, number_types.Uint8Flags
"""The kind of an 8-bit integer field: I8 is signed, and U8 unsigned."""
I16, U16 = number_types.Int16Flags, number_types.Uint16Flags
"""The kind of a 16-bit integer field: I16 is signed, and U16 unsigned."""
I32, U32 = number_types.Int32Flags, number_types.Uint32Flags
"""The kind of a 32-bit integer field: I32 is signed, and U32 unsigned."""
I64, U64 = number_types.Int64Flags, number_types.Uint64Flags
"""The kind of a 64-bit integer field: I64 is signed, and U64 unsigned."""
F32, F64 = number_types.Float32Flags, number_types.Float64Flags
"""The kind of a float field: F32 has 32 bits, and F64 has 64."""
STRING = "string"
"""The kind of a field that holds UTF-8 text."""
BYTES = "bytes"
"""The kind of a field that holds raw bytes, on an 8-byte boundary. Its value is a buffer."""
ALIGNED_BYTES = "aligned bytes"
"""The kind of a field that holds raw bytes on a 16-byte boundary, as vector instructions need."""
SHARED_BYTES = "shared bytes"
"""Like BYTES, but fields with equal contents refer to one copy of them."""

_SCALARS = {
    kind: number_types.to_numpy_type(kind)
    for kind in (BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F32, F64)
}
_OFFSET_BYTES = 4
_ALIGNMENT = 8
_BYTES_ALIGNMENTS: Mapping[Any, int] = {
    BYTES: _ALIGNMENT,
    SHARED_BYTES: _ALIGNMENT,
    ALIGNED_BYTES: 16,
}
_FIELD_BYTES = 12
"""The most that the fields of a table take on average, with their padding and union tags."""
_LONGEST_SHARED = 32
"""Equal strings and integer vectors of up to this many items, such as shapes, are stored once."""


@dataclass(frozen=True, eq=False)
class Vector:
    """The kind of a field that holds a list of scalars, strings or tables."""

    element: Kind


class Union:
    """The kind of a field that holds one of several tables. `members` are in schema order.

    A member that is None is never written, and its contents are not read.
    """

    def __init__(self, members: Mapping[str, Table | None]) -> None:
        self.members = members
        self._tags = {name: tag for tag, name in enumerate(members, start=1)}
        self._names = dict(enumerate(members, start=1))


class Table:
    """A table's fields, in schema order. A field of kind None is neither written nor read."""

    def __init__(self, **fields: Kind | None) -> None:
        self.fields = fields
        self._slots: dict[str, int] = {}
        self._slot_count = 0
        for name, kind in fields.items():
            # A union's tag takes the slot before its table.
            self._slot_count += 2 if isinstance(kind, Union) else 1
            self._slots[name] = self._slot_count - 1


Kind: TypeAlias = type | str | Vector | Union | Table


def write(
    root: Table, value: Mapping[str, Any], identifier: bytes, header_size: int = 0
) -> bytearray:
    """Serialize a table, and leave `header_size` zero bytes after the 4-byte file identifier."""
    # A builder that has to grow copies all the weights in it, so it starts large enough.
    capacity = _size_bound(root, value) + header_size + 6 * _ALIGNMENT
    if capacity > limits.FLATBUFFER_BYTES:
        raise UnsupportedError(
            "The model does not fit this target's file, a FlatBuffer, which holds at most 2 GiB. "
            "Quantize the model, or compile it in parts."
        )
    writer = _Writer(capacity - capacity % _ALIGNMENT)
    table = writer.add(root, value)
    # Padding goes behind the header, which must follow the root's offset and the identifier.
    writer.builder.Prep(max(writer.builder.minalign, _ALIGNMENT), header_size + 2 * _OFFSET_BYTES)
    writer.reserve(header_size)
    writer.builder.Finish(table, identifier)
    # The builder fills its buffer from the end. `Output` would copy the whole file.
    data: bytearray = writer.builder.Bytes
    del data[: writer.builder.Head()]
    return data


def _size_bound(kind: Any, value: Any) -> int:
    """Return an upper bound on the bytes of a table, vector or string and all that it refers to."""
    if isinstance(kind, str):
        padding = _ALIGNMENT + _BYTES_ALIGNMENTS.get(kind, _ALIGNMENT)
        return padding + len(value.encode() if kind == STRING else value)
    if isinstance(kind, Table):
        size = 2 * _ALIGNMENT + 2 * kind._slot_count + _FIELD_BYTES * len(value)
        for name, item in value.items():
            if (field := kind.fields[name]) not in _SCALARS:
                size += _size_bound(field, item)
        return size
    if isinstance(kind, Union):
        return _ALIGNMENT + _size_bound(kind.members[value[0]], value[1])
    if kind.element in _SCALARS:
        return 2 * _ALIGNMENT + int(kind.element.bytewidth) * len(value)
    size = _ALIGNMENT
    for item in value:
        size += _OFFSET_BYTES + _size_bound(kind.element, item)
    return size


class _Writer:
    """Writes values with the package's builder.

    The builder is pure Python, and its `Prepend` methods spend most of their time on alignment.
    So the writer aligns once for a table or vector, and then uses the `Place` methods.
    """

    def __init__(self, capacity: int) -> None:
        self.builder = flatbuffers.Builder(capacity)
        self._shared: dict[object, int] = {}

    def add(self, kind: Any, value: Any) -> int:
        """Write a table, vector or string, and return the builder's offset of it."""
        if kind == STRING:
            return self._string(value)
        if isinstance(kind, Table):
            return self._table(kind, value) if value else self._empty_table
        if isinstance(kind, Union):
            return self.add(kind.members[value[0]], value[1])
        if kind == SHARED_BYTES:
            return self._shared_bytes(value)
        if kind in _BYTES_ALIGNMENTS:
            return self._bytes(value, _BYTES_ALIGNMENTS[kind])
        if kind.element in _SCALARS:
            return self._scalars(kind.element, value)
        return self._references([self.add(kind.element, item) for item in value])

    def reserve(self, size: int) -> memoryview:
        """Prepend `size` zero bytes that start on an 8-byte boundary, and return a view of them."""
        builder = self.builder
        builder.Prep(_ALIGNMENT, size)
        builder.head -= size
        return memoryview(builder.Bytes)[builder.head :][:size]

    @functools.cached_property
    def _empty_table(self) -> int:
        """The offset of the one table that every table without fields shares."""
        return self._table(Table(), {})

    def _table(self, table: Table, value: Mapping[str, Any]) -> int:
        builder = self.builder
        scalars: list[tuple[int, Any, Any]] = []
        references: list[tuple[int, int]] = []
        # Zeros are written too, since a schema's default need not be zero.
        for name, item in value.items():
            kind, slot = table.fields[name], table._slots[name]
            if kind in _SCALARS:
                scalars.append((slot, kind, item))
                continue
            references.append((slot, self.add(kind, item)))
            if isinstance(kind, Union):
                # A tag is one byte. As a little-endian U32, it brings its own padding.
                scalars.append((slot - 1, U32, kind._tags[item[0]]))
        builder.Prep(_OFFSET_BYTES, _FIELD_BYTES * len(value))
        builder.StartObject(table._slot_count)
        for slot, offset in references:
            builder.PlaceUOffsetT(builder.Offset() + _OFFSET_BYTES - offset)
            builder.Slot(slot)
        alignment = _OFFSET_BYTES
        for slot, scalar, item in scalars:
            if scalar.bytewidth > alignment:
                builder.Prep(scalar.bytewidth, 0)
            builder.Place(item, scalar)
            builder.Slot(slot)
            alignment = scalar.bytewidth
        return int(builder.EndObject())

    def _bytes(self, data: bytes | memoryview, alignment: int) -> int:
        # `CreateByteVector` takes no memoryview, and would make temporary copies of the data.
        self.builder.StartVector(1, len(data), alignment)
        self.reserve(len(data))[:] = data
        return int(self.builder.EndVector())

    def _shared_bytes(self, data: bytes | memoryview) -> int:
        key = SHARED_BYTES, xxhash.xxh3_128_digest(data)
        if key not in self._shared:
            self._shared[key] = self._bytes(data, _ALIGNMENT)
        return self._shared[key]

    def _references(self, offsets: list[int]) -> int:
        position = self.builder.StartVector(_OFFSET_BYTES, len(offsets), _OFFSET_BYTES)
        for offset in reversed(offsets):
            position += _OFFSET_BYTES
            self.builder.PlaceUOffsetT(position - offset)
        return int(self.builder.EndVector())

    def _string(self, text: str) -> int:
        if len(text) > _LONGEST_SHARED or text not in self._shared:
            # Given a `str`, the builder reserves one byte for each character, even outside ASCII.
            self._shared[text] = self.builder.CreateString(text.encode())
        return self._shared[text]

    def _scalars(self, kind: Any, items: Any) -> int:
        # Floats are not shared, since 0.0 equals -0.0.
        key = None if len(items) > _LONGEST_SHARED or kind in (F32, F64) else (kind, *items)
        if key is None or key not in self._shared:
            self._shared[key] = self.builder.CreateNumpyVector(np.array(items, _SCALARS[kind]))
        return self._shared[key]


def read(root: Table, data: bytes | bytearray | memoryview) -> dict[str, Any]:
    """Parse a whole buffer, and raise a `FormatError` if it is damaged.

    An absent field reads as 0, an empty list, an empty string or None, according to its kind.
    """
    try:
        return _Reader(data).follow(root, 0)  # type: ignore[no-any-return]
    except (struct.error, LookupError, TypeError, ValueError) as error:
        raise FormatError("its tables are truncated or corrupt") from error


class _Reader:
    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        # A table at position 0 gives the package's accessors for absolute positions.
        self._buffer = flatbuffers.table.Table(data, 0)
        # Corrupt offsets can make objects overlap, so that a small file would expand without end.
        self._budget = _LONGEST_SHARED * len(data) // 2

    def follow(self, kind: Any, position: int) -> Any:
        """Read the table, vector or string that the offset at `position` refers to."""
        buffer = self._buffer
        if isinstance(kind, Table):
            return self._table(
                kind, flatbuffers.table.Table(buffer.Bytes, buffer.Indirect(position))
            )
        if kind in _BYTES_ALIGNMENTS:
            return buffer.GetVectorAsNumpy(U8, position).data
        count = buffer.VectorLen(position)
        self._spend(count)
        start = buffer.Vector(position)
        if kind == STRING:
            return np.frombuffer(buffer.Bytes, np.uint8, count, start).tobytes().decode()
        if kind.element in _SCALARS:
            return np.frombuffer(buffer.Bytes, _SCALARS[kind.element], count, start).tolist()
        return [self.follow(kind.element, start + _OFFSET_BYTES * index) for index in range(count)]

    def _table(self, table: Table, stored: flatbuffers.table.Table) -> dict[str, Any]:
        self._spend(table._slot_count)
        value: dict[str, Any] = {}
        for name, kind in table.fields.items():
            if kind is None:
                continue
            # A vtable has two sizes, and then a 2-byte entry for each slot.
            entry = 2 * (2 + table._slots[name])
            if not (offset := stored.Offset(entry)):
                value[name] = _default(kind)
            elif kind in _SCALARS:
                value[name] = stored.Get(kind, stored.Pos + offset)
            elif isinstance(kind, Union):
                member = kind._names[stored.GetSlot(entry - 2, 0, U8)]
                fields = kind.members[member]
                value[name] = member, fields and self.follow(fields, stored.Pos + offset)
            else:
                value[name] = self.follow(kind, stored.Pos + offset)
        return value

    def _spend(self, items: int) -> None:
        self._budget -= items
        if self._budget < 0:
            raise ValueError("The buffer holds more items than its size allows.")


def _default(kind: Kind) -> Any:
    if isinstance(kind, Vector):
        return []
    if kind == STRING:
        return ""
    return 0 if kind in _SCALARS else None
