"""What defines an operator: its attributes, type rule, reference semantics and traits."""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir.types import TensorType

if TYPE_CHECKING:
    from lowerdeck.ir.graph import Node


class Trait(enum.Flag):
    NONE = 0
    ELEMENTWISE = enum.auto()
    """Each result element depends on the same place in each operand, after broadcasting."""
    MOVEMENT = enum.auto()
    """It moves elements and does no arithmetic."""
    REDUCTION = enum.auto()
    """It collapses the axes in `attrs.axes` to size 1."""
    STORED = enum.auto()
    """Its type rule and reference see quantized tensors as stored, and not as real numbers."""
    EFFECT = enum.auto()
    """It must run even though nothing reads its result, so it is never erased as unused."""


class Attrs:
    """A node's compile-time arguments, read as `node.attrs.stride`."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.__dict__.update({name: _frozen(value) for name, value in values.items()})

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def key(self) -> Hashable:
        # `repr` tells 0.0 from -0.0 and 1 from 1.0, which `==` does not.
        return tuple((name, value, repr(value)) for name, value in sorted(vars(self).items()))


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple | range) else value


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """An operator. `infer` and `reference` take the operands, then the attributes by keyword."""

    name: str
    summary: str
    infer: Callable[..., TensorType | Sequence[TensorType]]
    reference: Callable[..., Any]
    traits: Trait = Trait.NONE
    steps_per_element: Callable[[Node], int] | None = None
    """Multiply-accumulates or comparisons per result element, where there are more than one."""

    def __repr__(self) -> str:
        return self.name


REGISTRY: dict[str, Op] = {}


def define(
    name: str,
    summary: str,
    infer: Callable[..., TensorType | Sequence[TensorType]],
    reference: Callable[..., Any],
    traits: Trait = Trait.NONE,
    steps_per_element: Callable[[Node], int] | None = None,
) -> Op:
    """Add an operator to the IR. Builders then offer it as a method of that name."""
    require(name not in REGISTRY, f"the operator {name} is defined twice")
    REGISTRY[name] = Op(name, summary, infer, reference, traits, steps_per_element)
    return REGISTRY[name]


def operator(
    infer: Callable[..., TensorType | Sequence[TensorType]],
    traits: Trait = Trait.NONE,
    steps_per_element: Callable[[Node], int] | None = None,
) -> Callable[[Callable[..., Any]], Op]:
    """Define an operator by its reference semantics, which lend it their name and docstring."""

    def decorate(reference: Callable[..., Any]) -> Op:
        summary = (reference.__doc__ or "").strip().splitlines()[0]
        return define(reference.__name__, summary, infer, reference, traits, steps_per_element)

    return decorate


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidGraphError(problem)
