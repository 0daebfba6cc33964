"""FlatBuffers, driven by tables that declare a format's fields in slot order.

A table's value is a dict; a missing field takes the format's default. A union's value is a pair
of the member's name and its value.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lowerdeck import limits
from lowerdeck.errors import FormatError, UnsupportedError

# Scalars, as `struct` codes.
BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F32, F64 = "?bBhHiIqQfd"
STRING = "string"
BYTES = "bytes"
"""A vector of bytes on an 8-byte boundary, given and read as a buffer."""


@dataclass(frozen=True)
class Vector:
    element: Kind


@dataclass(frozen=True)
class Union:
    """Takes two slots: the member's tag, counted from 1 in the order given, and its table."""

    members: Mapping[str, Table | None]


class Table:
    """Fields in slot order. A field of kind None holds the place of one that we never use."""

    def __init__(self, **fields: Kind | None) -> None:
        self.fields = fields
        self.slots: dict[str, int] = {}
        self.slot_count = 0
        for name, kind in fields.items():
            self.slot_count += 2 if isinstance(kind, Union) else 1
            self.slots[name] = self.slot_count - 1


Kind: TypeAlias = str | Vector | Union | Table


def _is_scalar(kind: Kind | None) -> bool:
    return isinstance(kind, str) and kind not in (STRING, BYTES)


def _default(kind: Kind) -> Any:
    if isinstance(kind, Vector):
        return []
    if kind == STRING:
        return ""
    return 0 if _is_scalar(kind) else None


def write(
    root: Table, value: Mapping[str, Any], identifier: bytes, header_size: int = 0
) -> bytearray:
    """Serialize a table. `header_size` bytes are left free after the identifier."""
    writer = _Writer()
    writer.out += bytes(4) + identifier + bytes(header_size)
    writer.link(0, root, value)
    _refuse_past_limit(len(writer.out))
    return writer.out


def _refuse_past_limit(size: int) -> None:
    if size > limits.FLATBUFFER_BYTES:
        raise UnsupportedError(
            "The model does not fit this target's file, a FlatBuffer, which holds at most 2 GiB. "
            "Quantize the model, or compile it in parts."
        )


@dataclass(frozen=True)
class _Layout:
    """Where a table keeps one particular set of fields."""

    vtable_position: int
    packing: struct.Struct
    names: Sequence[str]
    """The fields in packing order; a union appears twice, and its tag comes last."""
    links: Sequence[tuple[str, int]]


class _Writer:
    """Writes front to back: each object first, then whatever it points to."""

    def __init__(self) -> None:
        self.out = bytearray()
        self._layouts: dict[tuple[Table, tuple[str, ...]], _Layout] = {}

    def link(self, position: int, kind: Any, value: Any) -> None:
        """Write an object, and store the offset to it at `position`."""
        if isinstance(kind, Union):
            kind, value = kind.members[value[0]], value[1]
        target = (
            self._table(kind, value) if isinstance(kind, Table) else self._sequence(kind, value)
        )
        struct.pack_into("<I", self.out, position, target - position)

    def _start(self, alignment: int, lead: int = 0) -> int:
        self.out += bytes(-(len(self.out) + lead) % alignment)
        return len(self.out)

    def _sequence(self, kind: Any, items: Any) -> int:
        if kind == STRING:
            text, start = items.encode(), self._start(4)
            self.out += struct.pack("<I", len(text)) + text + b"\0"
        elif kind == BYTES:
            start = self._start(8, lead=4)
            _refuse_past_limit(start + len(items))
            self.out += struct.pack("<I", len(items))
            self.out += items
        elif _is_scalar(kind.element):
            start = self._start(max(4, struct.calcsize(kind.element)), lead=4)
            self.out += struct.pack(f"<I{len(items)}{kind.element}", len(items), *items)
        else:
            start = self._start(4)
            self.out += struct.pack("<I", len(items)) + bytes(4 * len(items))
            for index, item in enumerate(items, start=1):
                self.link(start + 4 * index, kind.element, item)
        return start

    def _table(self, table: Table, value: Mapping[str, Any]) -> int:
        key = table, tuple(value)
        layout = self._layouts.get(key) or self._layouts.setdefault(key, self._lay_out(*key))
        inline = []
        for name in layout.names:
            kind = table.fields[name]
            if isinstance(kind, Union):
                inline.append(list(kind.members).index(value[name][0]) + 1)
            else:
                inline.append(value[name])
        # The fields follow a 4-byte offset to the vtable, widest first.
        start = self._start(8, lead=4)
        self.out += layout.packing.pack(start - layout.vtable_position, *inline)
        for name, offset in layout.links:
            self.link(start + offset, table.fields[name], value[name])
        return start

    def _lay_out(self, table: Table, names: Sequence[str]) -> _Layout:
        cells: list[tuple[str, int, str]] = []
        for name in names:
            kind, slot = table.fields[name], table.slots[name]
            cells.append((name, slot, str(kind) if _is_scalar(kind) else "4x"))
            if isinstance(kind, Union):
                cells.append((name, slot - 1, U8))
        cells.sort(key=lambda cell: -struct.calcsize(cell[2]))
        offsets, size, links = [0] * (max((slot for _, slot, _ in cells), default=-1) + 1), 4, []
        for name, slot, code in cells:
            offsets[slot] = size
            if code == "4x":
                links.append((name, size))
            size += struct.calcsize(code)
        position = self._start(2)
        self.out += struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), size, *offsets)
        packing = struct.Struct("<i" + "".join(code for _, _, code in cells))
        return _Layout(position, packing, [name for name, _, code in cells if code != "4x"], links)


def read(root: Table, data: bytes | memoryview) -> dict[str, Any]:
    """Parse a whole buffer. Absent fields read as 0, an empty list or string, or None."""
    try:
        return _Reader(data).follow(0, root)  # type: ignore[no-any-return]
    except (struct.error, IndexError, UnicodeDecodeError) as error:
        raise FormatError("its tables are truncated or corrupt") from error


class _Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        # Corrupt offsets can make objects overlap, so that a small file unfolds without end.
        self._budget = 4 * len(data)

    def _scalars(self, code: str, position: int, count: int = 1) -> tuple[Any, ...]:
        self._budget -= count
        if position < 0 or self._budget < 0:
            raise IndexError(position)
        return struct.unpack_from(f"<{count}{code}", self._data, position)

    def follow(self, position: int, kind: Any) -> Any:
        start = position + self._scalars(U32, position)[0]
        if isinstance(kind, Table):
            return self._table(start, kind)
        (count,) = self._scalars(U32, start)
        if kind == STRING:
            return self._scalars("s", start + 4, count)[0].decode()
        if kind == BYTES:
            if start + 4 + count > len(self._data):
                raise IndexError(count)
            return memoryview(self._data)[start + 4 : start + 4 + count]
        if _is_scalar(kind.element):
            return list(self._scalars(kind.element, start + 4, count))
        return [self.follow(start + 4 * index, kind.element) for index in range(1, count + 1)]

    def _table(self, start: int, table: Table) -> dict[str, Any]:
        vtable = start - self._scalars(I32, start)[0]
        slot_count = min(table.slot_count, max(0, self._scalars(U16, vtable)[0] // 2 - 2))
        offsets = self._scalars(U16, vtable + 4, slot_count) + (0,) * table.slot_count
        value: dict[str, Any] = {}
        for name, kind in table.fields.items():
            offset = offsets[table.slots[name]]
            if kind is None:
                continue
            if not offset:
                value[name] = _default(kind)
            elif isinstance(kind, Union):
                (tag,) = self._scalars(U8, start + offsets[table.slots[name] - 1])
                member, member_table = list(kind.members.items())[tag - 1]
                value[name] = member, member_table and self.follow(start + offset, member_table)
            elif _is_scalar(kind):
                (value[name],) = self._scalars(str(kind), start + offset)
            else:
                value[name] = self.follow(start + offset, kind)
        return value
