"""Operators that the IR lacks, and that the portable kernels compute."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from lowerdeck.ir import TensorType, Trait, operator, ops

FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in """
        acos acosh asin asinh atan atan2 atanh cosh sinh tan expm1 log1p log2 log10 fmod
        bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
    """.split()  # noqa: SIM905
} | {"trunc_div": lambda a, b: torch.div(a, b, rounding_mode="trunc")}
"""The functions that a `c_function` can compute, by name."""


@operator(ops.add.infer, Trait.ELEMENTWISE)
def c_function(*operands: Tensor, name: str) -> Tensor:
    """An elementwise PyTorch operator that C has too, such as `atan2` or `bitwise_and`."""
    return FUNCTIONS[name](*operands)


@operator(ops.sum.infer, steps_per_element=ops.sum.steps_per_element)
def reduce_product(x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """Product along one axis."""
    return x.prod(axes[0], keepdim=True, dtype=x.dtype)


@operator(lambda x, count, descending: TensorType(torch.int64, (*x.shape[:-1], count)))
def sorted_positions(x: Tensor, *, count: int, descending: bool) -> Tensor:
    """The indices of each row's `count` least or greatest elements, for `topk` and `sort`."""
    return x.argsort(dim=-1, descending=descending, stable=True)[..., :count]


@operator(lambda x, positions, values: x)
def accumulate(x: Tensor, positions: Tensor, values: Tensor) -> Tensor:
    """Add to the elements of a vector at positions that may repeat, for `scatter_add`."""
    return x.index_add(0, positions, values)


@operator(lambda x, dtype, **attrs: TensorType(dtype, x.shape))
def quantize_by_reciprocal(
    x: Tensor, *, dtype: torch.dtype, reciprocal: float, zero_point: int, limits: Sequence[int]
) -> Tensor:
    """Quantize floats by a product with the scale's reciprocal, with ties to even."""
    steps = (x * reciprocal).nan_to_num(0.0).round()
    return (steps + zero_point).clamp(limits[0], limits[1]).to(dtype)
