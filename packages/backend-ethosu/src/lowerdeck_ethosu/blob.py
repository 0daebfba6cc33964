"""The payload that ExecuTorch's Ethos-U delegate reads, which is a sequence of named blocks."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowerdeck.backend import align
from lowerdeck.errors import FormatError

DELEGATE_ID = "EthosUBackend"

FAST_SCRATCH_SPEC = "fast_scratch_bytes"
"""The key of the compile spec that holds the fast scratch's size in decimal. The blob itself does
not record that size.
"""

_ALIGNMENT = 16
_FIRST, _LAST = "vela_bin_stream", "vela_end_stream"
_CONTENTS = ("cmd_data", "weight_data", "scratch_size", "inputs", "outputs")
_BLOCK_HEADER = struct.Struct("<16sI?11x")
"""A block's name, its length, and whether its data is only a key into the `.pte`'s named data."""
_COUNT = struct.Struct("<I")
MOST_AXES = 6
_IO_TENSOR = struct.Struct(f"<{MOST_AXES}iiii")


@dataclass(frozen=True)
class IoTensor:
    """An input or output, which the delegate copies to or from the scratch memory."""

    shape: tuple[int, ...]
    """At most six sizes. A stored shape is padded to six with leading ones."""
    element_bytes: int
    offset: int
    region: int = 1
    """The memory region. The delegate ignores it, and always uses the scratch memory."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True)
class Blob:
    """One compiled region: its command stream, its weights, and its inputs and outputs."""

    commands: bytes
    """The command stream with the NPU driver's header, which begins with `COP1`."""
    constants: bytes
    scratch_bytes: int
    inputs: Sequence[IoTensor]
    outputs: Sequence[IoTensor]


def write(blob: Blob) -> bytes:
    contents = (
        blob.commands,
        blob.constants,
        _COUNT.pack(blob.scratch_bytes),
        _write_io(blob.inputs),
        _write_io(blob.outputs),
    )
    blocks = [(_FIRST, b""), *zip(_CONTENTS, contents, strict=True), (_LAST, b"")]
    return b"".join(
        _BLOCK_HEADER.pack(name.encode(), len(data), False)
        + bytes(data).ljust(align(len(data), _ALIGNMENT), b"\0")
        for name, data in blocks
    )


def read(data: bytes | memoryview, named_data: Mapping[str, memoryview] | None = None) -> Blob:
    """Parse a blob. Some blocks may be keys into `named_data`, the named data of its `.pte`."""
    blocks = dict(_read_blocks(memoryview(data), named_data or {}))
    if missing := [name for name in _CONTENTS if name not in blocks]:
        raise _damaged(f"it lacks the block `{missing[0]}`")
    if len(blocks["scratch_size"]) != _COUNT.size:
        raise _damaged("its block `scratch_size` is not one number")
    (scratch_bytes,) = _COUNT.unpack(blocks["scratch_size"])
    inputs, outputs = (
        _read_io(name, blocks[name], scratch_bytes) for name in ("inputs", "outputs")
    )
    return Blob(blocks["cmd_data"], blocks["weight_data"], scratch_bytes, inputs, outputs)


def _damaged(reason: str) -> FormatError:
    return FormatError(
        f"The Ethos-U delegate's data is damaged: {reason}. Compile or copy the file again."
    )


def _write_io(tensors: Sequence[IoTensor]) -> bytes:
    return _COUNT.pack(len(tensors)) + b"".join(
        _IO_TENSOR.pack(
            *(1,) * (MOST_AXES - len(each.shape)),
            *each.shape,
            each.element_bytes,
            each.offset,
            each.region,
        )
        for each in tensors
    )


def _read_blocks(
    data: memoryview, named_data: Mapping[str, memoryview]
) -> Iterator[tuple[str, bytes]]:
    position = 0
    while position + _BLOCK_HEADER.size <= len(data):
        padded_name, length, is_key = _BLOCK_HEADER.unpack_from(data, position)
        name = padded_name.rstrip(b"\0").decode(errors="replace")
        if position == 0 and name != _FIRST:
            raise _damaged(f"it does not begin with the block `{_FIRST}`")
        if name == _LAST:
            return
        if name not in (_FIRST, *_CONTENTS):
            raise _damaged(f"it has an unknown block, {name!r}")
        position += _BLOCK_HEADER.size
        stored = bytes(data[position : position + length])
        if len(stored) < length:
            raise _damaged(f"its block `{name}` has {len(stored)} of {length} bytes")
        content = named_data.get(stored.decode(errors="replace")) if is_key else stored
        if content is None:
            raise _damaged(f"its block `{name}` refers to named data that is not in the file")
        yield name, bytes(content)
        position += align(length, _ALIGNMENT)
    raise _damaged(f"it ends before the block `{_LAST}`")


def _read_io(name: str, data: bytes, scratch_bytes: int) -> list[IoTensor]:
    count = int.from_bytes(data[: _COUNT.size], "little")
    if len(data) != _COUNT.size + count * _IO_TENSOR.size:
        raise _damaged(f"its block `{name}` has {len(data)} bytes for {count} tensors")
    tensors = [
        IoTensor(row[:MOST_AXES], *row[MOST_AXES:])
        for row in _IO_TENSOR.iter_unpack(data[_COUNT.size :])
    ]
    for index, each in enumerate(tensors):
        is_valid = min(*each.shape, each.element_bytes) > 0 and each.offset >= 0
        if not is_valid or each.offset + each.size > scratch_bytes:
            raise _damaged(
                f"entry {index} of its `{name}` lies outside its {scratch_bytes} bytes of scratch"
            )
    return tensors
