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


def identity_of_extreme(dtype: torch.dtype, is_maximum: bool) -> float:
    """Return the maximum or the minimum of no elements: the number that never wins."""
    if dtype == torch.bool:
        return not is_maximum
    if dtype.is_floating_point:
        return -math.inf if is_maximum else math.inf
    return torch.iinfo(dtype).min if is_maximum else torch.iinfo(dtype).max


def _extreme(is_maximum: bool) -> Callable[..., torch.Tensor]:
    """Return torch's `amax` or `amin`, extended to axes that are empty."""

    def reduce(x: torch.Tensor, axes: tuple[int, ...], keepdim: bool) -> torch.Tensor:
        if x.numel():
            return (torch.amax if is_maximum else torch.amin)(x, axes, keepdim)
        shape = x.sum(axes, keepdim).shape
        return x.new_full(shape, identity_of_extreme(x.dtype, is_maximum))

    return reduce


sum = _op("sum", "Sum over axes.", torch.sum)
mean = _op("mean", "Mean over axes.", torch.mean)
amax = _op("amax", "Maximum over axes; `any` for booleans.", _extreme(is_maximum=True))
amin = _op("amin", "Minimum over axes; `all` for booleans.", _extreme(is_maximum=False))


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
