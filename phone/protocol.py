"""The encoding of requests and replies, which `runner.cpp` describes.

This module imports only torch, so that the interpreter of an old release can use it too.
"""

import struct
from collections.abc import Iterable, Sequence
from typing import IO, Any

import torch

Field = str | int | float | bytes

_NUMBER, _FLOAT = struct.Struct("<q"), struct.Struct("<d")
_CHANNELS_LAST = [0, 2, 3, 1]
_DTYPES = {
    **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
    **{5: torch.float16, 6: torch.float32, 7: torch.float64, 11: torch.bool, 15: torch.bfloat16},
}
_SCALAR_TYPES = {dtype: code for code, dtype in _DTYPES.items()}


def write(stream: IO[bytes], fields: Iterable[Field]) -> None:
    stream.writelines(map(_encode, fields))
    stream.flush()


def fields_of(values: Sequence[Any]) -> list[Field]:
    """Return a method's inputs or outputs as fields: a count, then each one's kind and content."""
    fields: list[Field] = [len(values)]
    for value in values:
        if isinstance(value, torch.Tensor):
            fields += ["tensor", *_tensor_fields(value.detach())]
        else:
            fields += [type(value).__name__, *([] if value is None else [value])]
    return fields


class Reader:
    """A decoder of fields from a stream, which raises `EOFError` at the stream's end."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream = stream

    def number(self) -> int:
        return int(_NUMBER.unpack(self._read(_NUMBER.size))[0])

    def string(self) -> str:
        return self._read(self.number()).decode()

    def values(self) -> list[Any]:
        return [self._value() for _ in range(self.number())]

    def _value(self) -> Any:
        match self.string():
            case "tensor":
                return self._tensor()
            case "str":
                return self.string()
            case "int":
                return self.number()
            case "bool":
                return bool(self.number())
            case "float":
                return _FLOAT.unpack(self._read(_FLOAT.size))[0]
        return None

    def _tensor(self) -> torch.Tensor:
        dtype, shape, order = _DTYPES[self.number()], self._numbers(), self._numbers()
        if not (data := bytearray(self._read(self.number()))):
            return torch.empty(shape, dtype=dtype)
        stored = torch.frombuffer(data, dtype=dtype).view([shape[axis] for axis in order])
        return stored.permute([order.index(axis) for axis in range(len(order))])

    def _numbers(self) -> list[int]:
        return [self.number() for _ in range(self.number())]

    def _read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise EOFError
        return data


def _tensor_fields(tensor: torch.Tensor) -> list[Field]:
    is_channels_last = not tensor.is_contiguous() and tensor.is_contiguous(
        memory_format=torch.channels_last
    )
    order = _CHANNELS_LAST if is_channels_last else list(range(tensor.dim()))
    elements = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(
        tensor.permute(order).flatten()
    )
    data = elements.view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return [_SCALAR_TYPES[tensor.dtype], tensor.dim(), *tensor.shape, tensor.dim(), *order, data]


def _encode(field: Field) -> bytes:
    if isinstance(field, int):
        return _NUMBER.pack(field)
    if isinstance(field, float):
        return _FLOAT.pack(field)
    data = field.encode() if isinstance(field, str) else field
    return _NUMBER.pack(len(data)) + data
