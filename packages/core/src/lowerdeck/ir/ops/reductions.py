"""Reductions and running sums. A reduced axis stays, with size 1."""

import math
from collections.abc import Callable, Sequence

import torch

from lowerdeck.ir.graph import Node
from lowerdeck.ir.op import Op, Trait, define, operator, require
from lowerdeck.ir.types import TensorType


def _reduced_type(x: TensorType, *, axes: Sequence[int]) -> TensorType:
    is_valid = bool(axes) and list(axes) == sorted(set(axes) & set(range(x.rank)))
    require(is_valid, f"the axes {axes} are not distinct, ascending and in range")
    return x.with_shape(1 if axis in axes else size for axis, size in enumerate(x.shape))


def _index_type(x: TensorType, *, axes: Sequence[int]) -> TensorType:
    require(len(axes) == 1, "an index must be taken along exactly one axis")
    return TensorType(torch.int64, _reduced_type(x, axes=axes).shape)


def _reduced_elements(node: Node) -> int:
    return math.prod(node.inputs[0].type.max_shape[axis] for axis in node.attrs.axes)


def _op(name: str, summary: str, reduce: Callable[..., torch.Tensor]) -> Op:
    def reference(x: torch.Tensor, *, axes: Sequence[int]) -> torch.Tensor:
        return reduce(x, axes, keepdim=True).to(x.dtype)

    return define(name, summary, _reduced_type, reference, Trait.REDUCTION, _reduced_elements)


sum = _op("sum", "Sum over axes.", torch.sum)
mean = _op("mean", "Mean over axes.", torch.mean)
amax = _op("amax", "Maximum over axes; `any` for booleans.", torch.amax)
amin = _op("amin", "Minimum over axes; `all` for booleans.", torch.amin)


@operator(_index_type, Trait.REDUCTION, _reduced_elements)
def argmax(x: torch.Tensor, *, axes: Sequence[int]) -> torch.Tensor:
    """Index of the first maximum along one axis."""
    return torch.argmax(x, axes[0], keepdim=True)


@operator(_index_type, Trait.REDUCTION, _reduced_elements)
def argmin(x: torch.Tensor, *, axes: Sequence[int]) -> torch.Tensor:
    """Index of the first minimum along one axis."""
    return torch.argmin(x, axes[0], keepdim=True)


@operator(lambda x, axis: x)
def cumsum(x: torch.Tensor, *, axis: int) -> torch.Tensor:
    """Running sum along one axis."""
    return torch.cumsum(x, axis, dtype=x.dtype)
