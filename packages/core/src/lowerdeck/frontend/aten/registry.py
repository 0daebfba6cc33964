"""The table of converters from ATen operators to the IR, and the helpers for writing one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lowerdeck.ir import Builder, Dim, Graph, Origin, TensorType, Value
from lowerdeck.ir.builder import Operand

Function = TypeVar("Function", bound=Callable[..., Any])


class Declined(Exception):  # noqa: N818
    """Raised by a converter that does not handle a call. Torch's decomposition is tried next."""


class CallBuilder(Builder):
    """The builder that a converter gets. `results` has the types that the call must return."""

    def __init__(self, graph: Graph, origin: Origin, results: Sequence[TensorType]) -> None:
        super().__init__(graph, origin=origin)
        self.results = results

    @property
    def result(self) -> TensorType:
        """The type of the call's first result."""
        return self.results[0]

    def promote(self, operand: Operand, dtype: torch.dtype | None = None) -> Value:
        """Return a tensor, number or size as a tensor of `dtype`, by default the result's."""
        dtype = dtype or self.result.dtype
        return self.cast(self.tensor(operand, dtype), dtype)

    def keep(self, overload: torch._ops.OpOverload, *arguments: Any) -> Sequence[Value]:
        """Emit a call of a PyTorch operator, given all arguments in the order of its schema."""
        return self.call(overload, *arguments, types=self.results)


@dataclass(frozen=True)
class Converter:
    """Translates the calls of one PyTorch operator into IR.

    `convert` takes a `CallBuilder`, then the arguments in the order of the operator's schema with
    defaults filled in, and keyword-only ones by keyword. Tensors arrive as `Value`s.
    """

    convert: Callable[..., Any]
    is_view: bool = False
    """Whether `convert` returns `View`s of its first argument instead of values."""
    may_copy: bool = False
    """Whether the operator may return a copy instead of a view, depending on strides and types."""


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
    """Register a converter that returns `View`s. `names` are written as for `converts`."""
    return _register(names, is_view=True, may_copy=may_copy)


def decline_unless(condition: object) -> None:
    """Leave the call to torch's decomposition unless `condition` is true."""
    if not condition:
        raise Declined


def static(size: Dim) -> int:
    """Return a size as an `int`, or decline the call if the size is dynamic."""
    if not isinstance(size, int):
        raise Declined
    return size


def axis_of(x: Value, axis: int) -> int:
    """Return an axis as a non-negative number. Torch allows axis 0 or -1 on a tensor of rank 0."""
    return axis % max(x.rank, 1)


def per_axis(argument: int | Sequence[int], count: int) -> tuple[int, ...]:
    """Expand a window, stride or padding to one item for each of `count` spatial axes."""
    items = (argument,) if isinstance(argument, int) else tuple(argument)
    decline_unless(all(isinstance(item, int) for item in items))
    return items * count if len(items) == 1 else items
