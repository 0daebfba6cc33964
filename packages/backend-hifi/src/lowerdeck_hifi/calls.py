"""What a model becomes before it is text: calls, and the memory that they point into."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from lowerdeck.backend import Buffer
from lowerdeck.ir import Origin

ALIGNMENT = 16
"""Of every tensor, constant and the scratch. It suits both cores and all kernels."""

TYPE_CODES = {
    torch.float32: "f32",
    torch.bool: "i8",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
"""What the name of one of our own kernels ends in. A boolean is an int8 that is 0 or 1."""

NNLIB_PREFIX = "xa_nn_"

FIRST_CHECK_STATUS = -100
"""What a run returns if the model's first check fails. Each further message counts down by one."""

SCRATCH, NULL = "SCRATCH", "NULL"
"""Arguments that are given as they are to be written, as any string is."""


@dataclass(eq=False)
class Constant:
    name: str
    """As the model has it, and so any text."""
    data: torch.Tensor


@dataclass(frozen=True)
class Pointer:
    storage: Buffer | Constant
    dtype: torch.dtype
    offset: int = 0
    """In bytes, as the strides are."""
    strides: tuple[int, ...] = ()
    """How far each of the call's own loops moves it."""
    step_stride: int = 0
    """How far the enclosing `Repeat` moves it."""
    drops_const: bool = False
    """For a parameter that nnlib only reads, but does not declare so."""

    def cast(self, dtype: torch.dtype) -> Pointer:
        return replace(self, dtype=dtype)

    def plus(self, elements: int) -> Pointer:
        return replace(self, offset=self.offset + elements * self.dtype.itemsize)

    def moving(self, *elements: int) -> Pointer:
        return replace(self, strides=tuple(each * self.dtype.itemsize for each in elements))


Argument = int | float | str | Pointer | tuple["Argument", ...]
"""A tuple is an array: of ints, of such arrays, or of pointers to bytes."""


@dataclass(frozen=True)
class Scratch:
    """The working memory of a call, and how to ask nnlib whether that is enough."""

    size: int
    getsize: str
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Call:
    function: str
    arguments: tuple[Argument, ...]
    origin: Origin
    loops: tuple[int, ...] = ()
    scratch: Scratch | None = None
    macs: int = 0
    """Over all of its loops."""
    failure_status: int | None = None
    """What the run returns if this call fails, where that is not the call's number."""

    @property
    def is_in_nnlib(self) -> bool:
        return self.function.startswith(NNLIB_PREFIX)

    @property
    def pointers(self) -> list[Pointer]:
        flat = (x for each in self.arguments for x in (each if isinstance(each, tuple) else [each]))
        return [x for x in flat if isinstance(x, Pointer)]

    @property
    def repeats(self) -> int:
        return math.prod(self.loops)


@dataclass(frozen=True)
class Repeat:
    """A loop around several calls, such as the steps of a recurrent layer."""

    count: int
    body: Sequence[Call]


def all_calls(statements: Sequence[Call | Repeat]) -> Iterator[tuple[Call, int]]:
    """Each call as it is written, and how many steps repeat it."""
    for each in statements:
        if isinstance(each, Repeat):
            yield from ((call, each.count) for call in each.body)
        else:
            yield each, 1
