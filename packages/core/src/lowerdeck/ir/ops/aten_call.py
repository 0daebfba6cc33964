"""The `aten` operator, which calls a PyTorch operator that the IR has no counterpart for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from lowerdeck.ir.op import operator
from lowerdeck.ir.types import TensorType

T = TypeVar("T")
Arguments = Sequence[tuple[str, Any]]


@dataclass(frozen=True)
class Operand:
    """A placeholder, among an `aten` node's arguments, for the node's input with this index."""

    index: int


def aten_name(overload: torch._ops.OpOverload) -> str:
    """Return `sort` for `aten::sort.stable`. An operator outside ATen keeps its namespace."""
    return overload._schema.name.removeprefix("aten::")


def fill_operands(arguments: Arguments, operands: Sequence[T]) -> dict[str, Any]:
    """Return an `aten` node's arguments by name, with its operands in place of the placeholders."""

    def fill(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return [fill(item) for item in argument]
        return operands[argument.index] if isinstance(argument, Operand) else argument

    return {name: fill(argument) for name, argument in arguments}


@operator(lambda *operands, overload, arguments, types: types)
def aten(
    *operands: torch.Tensor,
    overload: torch._ops.OpOverload,
    arguments: Arguments,
    types: Sequence[TensorType],
) -> Any:
    """Any other PyTorch operator."""
    values = fill_operands(arguments, operands)
    positional = [values.pop(a.name) for a in overload._schema.arguments if not a.kwarg_only]
    return overload(*positional, **values)
