"""A model as a sequence of C calls, and the memory that their arguments point into."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from lowerdeck.backend import Buffer, align
from lowerdeck.ir import Node, Origin

FIRST_CHECK_STATUS = -100
"""The status of a run that fails the model's first check. Later checks count down from it."""

SCRATCH = "SCRATCH"
"""The argument that points to the scratch memory, which all calls share."""


@dataclass(eq=False)
class Constant:
    """A tensor that the folder stores in read-only memory."""

    name: str
    """The name that the model gives it, which may be any text."""
    data: torch.Tensor
    section: str = ""
    """The linker section that holds it, or empty for the default one."""


@dataclass(frozen=True)
class Pointer:
    """An address in a buffer of the arena or in a constant, as an argument of a call."""

    storage: Buffer | Constant
    dtype: torch.dtype
    offset: int = 0
    """The distance from the start of the storage, in bytes."""
    strides: tuple[int, ...] = ()
    """The bytes by which each of the call's own loops advances the pointer."""
    step_stride: int = 0
    """The bytes by which each step of the innermost `Emitter.repeating` advances the pointer."""
    drops_const: bool = False
    """Whether to cast `const` away, for a function that only reads but does not declare so."""

    def cast(self, dtype: torch.dtype) -> Pointer:
        """Return the same address as a pointer to another type."""
        return replace(self, dtype=dtype)

    def plus(self, elements: int) -> Pointer:
        """Return this address advanced by a number of elements."""
        return replace(self, offset=self.offset + elements * self.dtype.itemsize)

    def moving(self, *elements: int) -> Pointer:
        """Return this pointer with a stride, in elements, for each of a call's loops."""
        return replace(self, strides=tuple(each * self.dtype.itemsize for each in elements))


Argument = int | float | str | Pointer | tuple["Argument", ...]
"""An argument of a call. A string is C source. A tuple becomes an array: of ints, of arrays of
ints, or of pointers to `int8_t`.
"""


@dataclass(frozen=True)
class Scratch:
    """The working memory that one call needs."""

    size: int
    """The size in bytes."""
    size_function: str = ""
    """The C function, if any, that returns the size which the linked library really needs.
    `NAME_init` calls it, and fails if the result is negative or more than the arena has.
    """
    arguments: tuple[Argument, ...] = ()
    """The arguments of `size_function`."""


@dataclass(frozen=True)
class Call:
    """A call of a C function that returns 0 on success, inside any number of loops."""

    function: str
    arguments: tuple[Argument, ...]
    origin: Origin
    """The layer of the model that the call computes."""
    loops: tuple[int, ...] = ()
    """The trip count of each loop, outermost first."""
    scratch: Scratch | None = None
    macs: int = 0
    """The multiply-accumulates of all its loops together, for a backend's estimate."""
    failure_status: int | None = None
    """The status of a run in which this call fails. The default is the call's number."""

    @property
    def pointers(self) -> list[Pointer]:
        """The pointers among the arguments, including those in arrays."""
        flat = (x for each in self.arguments for x in (each if isinstance(each, tuple) else [each]))
        return [x for x in flat if isinstance(x, Pointer)]


@dataclass(frozen=True)
class Repeat:
    """A loop around several calls, such as the steps of a recurrent layer."""

    count: int
    body: Sequence[Statement]


@dataclass(frozen=True)
class While:
    """A loop that runs for as long as the boolean at `condition` is true."""

    condition: Pointer
    body: Sequence[Statement]


@dataclass(frozen=True)
class If:
    """A choice between two blocks, by the boolean at `condition`."""

    condition: Pointer
    if_true: Sequence[Statement]
    if_false: Sequence[Statement]


Statement = Call | Repeat | While | If


def calls_with_steps(statements: Sequence[Statement], steps: int = 1) -> Iterator[tuple[Call, int]]:
    """Yield each call in source order, with the product of the counts of the `Repeat`s around it.

    Both sides of an `If` count, and one step of a `While`.
    """
    for each in statements:
        match each:
            case Call():
                yield each, steps
            case Repeat():
                yield from calls_with_steps(each.body, steps * each.count)
            case While():
                yield from calls_with_steps(each.body, steps)
            case If():
                yield from calls_with_steps([*each.if_true, *each.if_false], steps)


@dataclass(frozen=True)
class Plan:
    """A model as calls. Its arena holds the state, then all other tensors, then the scratch."""

    statements: Sequence[Statement]
    inputs: Sequence[Pointer]
    outputs: Sequence[Pointer]
    state: Sequence[tuple[Pointer, Constant]]
    """The address and the initial value of each state tensor."""
    activation_bytes: int
    """The size of the arena without the scratch."""
    alignment: int
    """The alignment in bytes of the arena, and of every buffer, constant and the scratch."""
    check_messages: Sequence[str]
    """The messages of the model's checks, in the order of their statuses."""
    buffers: Sequence[Buffer] = ()
    """The arena's buffers, with their offsets and lifetimes."""
    kernels_of: Mapping[Node, list[str]] = field(default_factory=dict)
    """The functions that each lowered node calls."""

    @property
    def calls_with_steps(self) -> list[tuple[Call, int]]:
        """Each call, and the number of steps of `Emitter.repeating` that run it."""
        return list(calls_with_steps(self.statements))

    @property
    def calls(self) -> list[Call]:
        """The calls in source order. A call's number is its position here, counted from 1."""
        return [call for call, _ in self.calls_with_steps]

    @property
    def call_counts(self) -> Counter[str]:
        """How often one run calls each function."""
        counts: Counter[str] = Counter()
        for call, steps in self.calls_with_steps:
            counts[call.function] += steps * math.prod(call.loops)
        return counts

    @property
    def scratch_bytes(self) -> int:
        """The size of the scratch, which is the most that any call needs."""
        sizes = (call.scratch.size for call in self.calls if call.scratch)
        return align(max(sizes, default=0), self.alignment)

    @property
    def arena_bytes(self) -> int:
        """The size of the whole arena."""
        return self.activation_bytes + self.scratch_bytes
