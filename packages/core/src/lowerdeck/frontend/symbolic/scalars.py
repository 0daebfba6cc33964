"""Imports numbers known only at run time: dynamic sizes, `.item()`, and arithmetic on them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.types import py_sym_types

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.frontend.symbolic.sizes import SizeReader
from lowerdeck.ir import Builder, Dim, Origin, Symbol, Value, dims
from lowerdeck.ir.builder import Operand

ARITHMETIC: dict[Any, Callable[..., Value]] = {
    operator.add: lambda b, x, y: b.add(x, y),
    operator.sub: lambda b, x, y: b.sub(x, y),
    operator.mul: lambda b, x, y: b.mul(x, y),
    operator.truediv: lambda b, x, y: b.div(x, y),
    operator.floordiv: lambda b, x, y: b.floor_div(x, y),
    operator.mod: lambda b, x, y: b.remainder(x, y),
    operator.pow: lambda b, x, y: b.pow(x, y),
    operator.neg: lambda b, x: b.neg(x),
    operator.abs: lambda b, x: b.abs(x),
    operator.eq: lambda b, x, y: b.equal(x, y),
    operator.ne: lambda b, x, y: b.not_equal(x, y),
    operator.lt: lambda b, x, y: b.less(x, y),
    operator.le: lambda b, x, y: b.less_equal(x, y),
    operator.gt: lambda b, x, y: b.less(y, x),
    operator.ge: lambda b, x, y: b.less_equal(y, x),
    math.trunc: lambda b, x: x,
    round: lambda b, x: b.round(x),
    math.floor: lambda b, x: b.floor(x),
    math.ceil: lambda b, x: b.ceil(x),
    torch.sym_float: lambda b, x: x,
    torch.sym_min: lambda b, x, y: b.minimum(x, y),
    torch.sym_max: lambda b, x, y: b.maximum(x, y),
    torch.sym_sqrt: lambda b, x: b.sqrt(x),
}
"""How to compute each Python function of symbolic numbers on tensors."""


@dataclass(frozen=True)
class Scalar:
    """A symbolic number. `read` gives a `Dim` if it is a size, and else a tensor of rank 0."""

    fake: Any
    read: Callable[[Builder], Dim | Value]
    element: Value | None = None
    """If the number comes from `.item()`, the rank-0 tensor that holds it, in its own type."""
    function: Any = None
    arguments: Sequence[Any] = ()
    """If the number is computed from others, the arguments that `function` was applied to."""

    @functools.cached_property
    def is_from_data(self) -> bool:
        """Whether the number depends on a tensor's elements, even if export has deduced it."""
        return self.element is not None or any(map(_is_from_data, self.arguments))

    @staticmethod
    def from_tensor(fake: Any, element: Value) -> Scalar:
        return Scalar(fake, lambda b: b.cast(element, _dtype([fake])), element)

    @staticmethod
    def of(number: Any, sizes: SizeReader, origin: Origin) -> Any:
        """Wrap a symbolic number whose computation is not known. Return anything else as it is."""
        if isinstance(number, torch.SymInt):
            return Scalar(number, lambda b: sizes.size(number))
        if isinstance(number, py_sym_types):
            return Scalar(number, lambda b: _refuse(number, origin))
        return number


def value_of(b: Builder, item: Any) -> Any:
    """Return the current IR value or size of a `Tensor` or `Scalar`, or any other item as it is."""
    return item.read(b) if isinstance(item, Tensor | Scalar) else item


def fake_of(item: Any) -> Any:
    """Return torch's fake for a `Tensor` or `Scalar`, or any other item as it is."""
    return item.fake if isinstance(item, Tensor | Scalar) else item


def as_tensor(b: Builder, number: Operand, dtype: torch.dtype) -> Value:
    """Return a tensor, a size or a Python number as a tensor of this type."""
    return b.cast(b.tensor(number, dtype), dtype)


def import_scalar(
    function: Any, args: Sequence[Any], fake: Any, sizes: SizeReader, b: Builder
) -> Any:
    """Import a call that returns a number, and return a `Scalar` or a constant."""
    if function in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
        return _usable_as_size(Scalar.from_tensor(fake, b.reshape(args[0].read(b), ())), sizes)
    if function is torch.sym_sum:
        return functools.reduce(lambda total, term: _add(total, term, sizes, b), args[0])
    number = _computed(function, args, fake, sizes, b)
    if isinstance(number, Scalar):
        return replace(number, function=function, arguments=args)
    # Export may have deduced this constant from an assertion, which must still be checked.
    if any(map(_is_from_data, args)):
        return Scalar(fake, lambda _: number, function=function, arguments=args)
    return number


def _add(left: Any, right: Any, sizes: SizeReader, b: Builder) -> Any:
    return import_scalar(operator.add, (left, right), fake_of(left) + fake_of(right), sizes, b)


def _is_from_data(number: Any) -> bool:
    return isinstance(number, Scalar) and number.is_from_data


def _computed(function: Any, args: Sequence[Any], fake: Any, sizes: SizeReader, b: Builder) -> Any:
    """Return a call's result as a size if it is one, and else as arithmetic on rank-0 tensors."""
    is_size = isinstance(fake, torch.SymInt) and sizes.from_data.is_defined(sizes.size(fake))
    if not is_size and function is torch.ops.aten.sym_size.int:
        # No node defines this size, so none enforces the bounds that export took from assertions.
        size = dims.of(Symbol(str(fake), 0, dims.UNBOUNDED, from_data=True))
        return Scalar(fake, lambda _: size) if isinstance(fake, torch.SymInt) else fake
    if is_size or function not in ARITHMETIC or any(isinstance(arg, Tensor) for arg in args):
        return Scalar.of(fake, sizes, b.origin)

    def compute(_: Builder) -> Value:
        dtype = _dtype([fake, *map(fake_of, args)])
        numbers = [value_of(b, arg) for arg in args]
        result = ARITHMETIC[function](b, *(as_tensor(b, number, dtype) for number in numbers))
        return b.cast(result, _dtype([fake]))

    return _usable_as_size(Scalar(fake, compute), sizes)


def _usable_as_size(number: Scalar, sizes: SizeReader) -> Scalar:
    """Let shapes depend on a number that a tensor holds. Once one does, it reads as a size."""
    if not isinstance(number.fake, torch.SymInt):
        return number
    size = sizes.size(number.fake)
    if not dims.depends_on_data(size):
        return number
    sizes.from_data.offer(size, lambda b: b.tensor(number.read(b), torch.int64))
    return replace(
        number, read=lambda b: size if sizes.from_data.is_defined(size) else number.read(b)
    )


def _dtype(numbers: Sequence[Any]) -> torch.dtype:
    if any(isinstance(number, float | torch.SymFloat) for number in numbers):
        return torch.float64
    return torch.bool if all(isinstance(n, bool | torch.SymBool) for n in numbers) else torch.int64


def _refuse(number: Any, origin: Origin) -> Value:
    raise UnsupportedError(
        f"The number {number} is computed in Python at run time, in a way that Lowerdeck "
        f"cannot compile.\n  {origin}\n"
        "  Compute it with tensor operators, or make the sizes that it uses static."
    )
