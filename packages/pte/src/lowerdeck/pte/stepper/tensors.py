"""A method's tensors, each a view of the bytes that the file assigns to it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.pte import schema
from lowerdeck.pte.reader import LoadedFile


@dataclass(eq=False)
class StoredTensor:
    """A tensor of a loaded method, which can be resized within its memory."""

    dtype: torch.dtype
    shape: Sequence[int]
    order: Sequence[int]
    """The axes in memory order, outermost first."""
    is_static: bool
    memory: torch.Tensor
    """The tensor's bytes, as many as its largest shape needs."""
    is_constant: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self) -> torch.Tensor:
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        elements = self.memory[: self.size].view(self.dtype)
        laid_out = elements.view([self.shape[axis] for axis in self.order])
        return laid_out.permute([self.order.index(axis) for axis in range(len(self.order))])

    def resize(self, shape: Sequence[int]) -> None:
        fits = len(shape) == len(self.shape) and (
            math.prod(shape) * self.dtype.itemsize <= len(self.memory)
        )
        if not fits or (self.is_static and list(shape) != list(self.shape)):
            raise LowerdeckError(
                f"a tensor of shape {list(shape)} does not fit the file's {list(self.shape)}"
            )
        self.shape = list(shape)

    def store(self, values: torch.Tensor) -> None:
        self.resize(values.shape)
        self.writable().copy_(values)

    def writable(self) -> torch.Tensor:
        if self.is_constant:
            raise LowerdeckError("it writes to a constant")
        return self.view()

    def overlaps(self, other: "StoredTensor") -> bool:
        starts = self.memory.data_ptr(), other.memory.data_ptr()
        return max(starts) < min(starts[0] + self.size, starts[1] + other.size)


def as_bytes(data: memoryview) -> torch.Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(data, dtype=torch.uint8)


def place(fields: dict[str, Any], file: LoadedFile, arenas: Sequence[torch.Tensor]) -> StoredTensor:
    """Return the tensor for an entry in the table of values. A state gets its initial value."""
    dtype, shape, order = schema.DTYPES[fields["scalar_type"]], fields["sizes"], fields["dim_order"]
    if min(shape, default=0) < 0 or sorted(order) != list(range(len(shape))):
        raise FormatError(f"a tensor has the shape {shape} and the order {order}")
    size = math.prod(shape) * dtype.itemsize
    allocation, index, extra = fields["allocation"], fields["data_index"], fields["extra"] or {}
    if extra.get("is_external"):
        raise FormatError(f"the data of `{extra['name']}` is in another file")
    if allocation:
        offset = allocation["offset_high"] << 32 | allocation["offset_low"]
        memory = _first(size, arenas[allocation["arena"]][offset:], "its arena")
        if offset % dtype.itemsize:
            raise FormatError(f"a tensor of {dtype.itemsize}-byte elements lies at {offset}")
        if index:
            initial = file.initial_state(index, extra.get("initial_states_index", 0))
            memory.copy_(_first(size, as_bytes(initial), "the initial state"))
    elif index:
        memory = _first(size, as_bytes(file.constant(index)), "the constants")
    else:
        # On a device this is the caller's memory.
        memory = torch.zeros(size, dtype=torch.uint8)
    is_static = fields["dynamism"] == schema.STATIC
    return StoredTensor(dtype, shape, order, is_static, memory, bool(index and not allocation))


def _first(size: int, data: torch.Tensor, what: str) -> torch.Tensor:
    if size > len(data):
        raise FormatError(f"a tensor of {size} bytes reaches past the end of {what}")
    return data[:size]
