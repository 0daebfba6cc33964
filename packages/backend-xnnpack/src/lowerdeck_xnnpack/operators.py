"""IR operators that only this backend has."""

from collections.abc import Sequence

import torch

from lowerdeck.ir import TensorType, Trait, operator, ops, with_size


def _argmax_pool_types(x: TensorType) -> tuple[TensorType, TensorType]:
    shape = with_size(x.shape, 2, 1)
    return x.with_shape(shape), TensorType(torch.int64, shape)


@operator(_argmax_pool_types, steps_per_element=lambda node: node.inputs[0].type.max_shape[2])
def argmax_pool(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The maximum along the width of a channels-last image, and its first index.

    The maximum is a result even where only the index is needed, because the runtime crashes if a
    node has a result that neither leaves the delegate nor is read. The maximum is meaningless for a
    row that holds a NaN.
    """
    return tuple(x.max(2, keepdim=True))


@operator(ops.prelu.infer, Trait.ELEMENTWISE)
def fill_or_negate(selector: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """`-x` where the selector is -1, and the selector itself where it is zero or more.

    This is XNNPACK's PReLU with `x` as the slopes. It is the only node that selects without
    arithmetic, so an infinity or NaN that is not selected does not affect the result.
    """
    return torch.where(selector < 0, selector * x, selector)


def _taken_type(x: TensorType, *, runs: Sequence[tuple[int, int]]) -> TensorType:
    return x.with_shape(with_size(x.shape, 1, sum(count for _, count in runs)))


@operator(_taken_type, Trait.MOVEMENT)
def take_rows(x: torch.Tensor, *, runs: Sequence[tuple[int, int]]) -> torch.Tensor:
    """Two or more slices along the middle of three axes, concatenated.

    Each of `runs` is a slice's start and length.
    """
    return torch.cat([x.narrow(1, *run) for run in runs], 1)


@operator(lambda x: x, Trait.ELEMENTWISE)
def nan_indicator(x: torch.Tensor) -> torch.Tensor:
    """1 where the input is NaN, and 0 elsewhere."""
    return x.isnan().to(x.dtype)
