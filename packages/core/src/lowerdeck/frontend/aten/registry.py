"""The table of ATen operators that import knows, and what a converter is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lowerdeck.ir import Builder, Dim, Graph, Origin, TensorType, Value
from lowerdeck.ir.builder import Operand

Function = TypeVar("Function", bound=Callable[..., Any])


class Declined(Exception):  # noqa: N818
    """A converter does not handle these arguments, so torch's own decomposition gets its turn."""


class CallBuilder(Builder):
    """A builder for one call of the exported graph, which knows the types of its results."""

    def __init__(self, graph: Graph, origin: Origin, results: Sequence[TensorType]) -> None:
        super().__init__(graph, origin=origin)
        self.results = results

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def promote(self, operand: Operand, dtype: torch.dtype | None = None) -> Value:
        """A tensor, number or size as a tensor of the result's element type, or of `dtype`."""
        dtype = dtype or self.result.dtype
        return self.cast(self.tensor(operand, dtype), dtype)

    def keep(self, overload: torch._ops.OpOverload, *arguments: Any) -> Sequence[Value]:
        """The call as it stands, given all of its arguments in the order of its schema."""
        return self.call(overload, *arguments, types=self.results)


@dataclass(frozen=True)
class Converter:
    """Turns one call into IR.

    `convert` takes a `CallBuilder`, then the arguments in the order of the operator's schema with
    defaults filled in, and keyword-only ones by keyword. Tensors arrive as values.
    """

    convert: Callable[..., Any]
    is_view: bool = False
    """It returns `View`s of its first argument, in place of values."""
    may_copy: bool = False
    """Strides and types decide whether the result is that view or a copy of it."""


CONVERTERS: dict[str, Converter] = {}


def _register(names: Sequence[str], **traits: bool) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        for name in names:
            CONVERTERS[name if "::" in name else f"aten::{name}"] = Converter(function, **traits)
        return function

    return decorate


def converts(*names: str) -> Callable[[Function], Function]:
    """Register a converter for whole operators (`add`) or single overloads (`max.dim`)."""
    return _register(names)


def views(*names: str, may_copy: bool = False) -> Callable[[Function], Function]:
    return _register(names, is_view=True, may_copy=may_copy)


def decline_unless(condition: object) -> None:
    if not condition:
        raise Declined


def static(size: Dim) -> int:
    """A size that the converter needs to know."""
    if not isinstance(size, int):
        raise Declined
    return size


def axis_of(x: Value, axis: int) -> int:
    """An axis counted from the front. Torch lets a tensor of rank 0 have an axis 0 or -1."""
    return axis % max(x.rank, 1)


def per_axis(argument: int | Sequence[int], count: int) -> tuple[int, ...]:
    """A window, stride or padding with one item for each spatial axis."""
    items = (argument,) if isinstance(argument, int) else tuple(argument)
    decline_unless(all(isinstance(item, int) for item in items))
    return items * count if len(items) == 1 else items
