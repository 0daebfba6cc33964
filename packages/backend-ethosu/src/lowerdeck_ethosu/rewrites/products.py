"""Builds products with constant integer weights, which are what an NPU computes fastest."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lowerdeck.ir import Value, ops, with_size
from lowerdeck.passes.integer import Fixed

_POINTWISE = {"stride": (1, 1), "padding": ((0, 0), (0, 0)), "dilation": (1, 1), "groups": 1}


def sums_of(x: Fixed, weights: torch.Tensor, **geometry: Any) -> Fixed:
    """Convolve int8 or int16 data with constant weights. Only a rescale can read the sums."""
    b = x.b
    sums = b.integer_conv(
        x.value,
        b.constant(weights, torch.int8),
        b.constant(torch.zeros(len(weights)), ops.SUM_TYPES[x.value.dtype]),
        zero_point=x.zero_point,
        weight_zero_point=0,
        **_POINTWISE | geometry,
    )
    return Fixed(b, sums, x.scale, x.bound * int(weights.abs().flatten(1).sum(1).max()))


def along_axis(
    x: Fixed, axis: int, matrix: torch.Tensor, finish: Callable[[Fixed], Fixed]
) -> Fixed:
    """Multiply one axis by a matrix of shape [new, old]. `finish` rescales the sums."""
    b, shape = x.b, x.value.type.max_shape
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])

    def swapped(value: Value, sizes: tuple[int, int]) -> Value:
        image = b.reshape(value, (1, before, *sizes))
        return (
            b.reshape(image, (1, before, *sizes[::-1])) if after == 1 else b.swap_axes(image, 2, 3)
        )

    rows = x.with_value(swapped(x.value, (shape[axis], after)))
    result = finish(sums_of(rows, matrix[:, None, None]))
    restored = swapped(result.value, (after, len(matrix)))
    return result.with_value(b.reshape(restored, with_size(shape, axis, len(matrix))))
