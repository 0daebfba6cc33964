"""Builds products with constant integer weights, which are what an NPU computes fastest."""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Value, with_size
from lowerdeck.passes.integer import Fixed, convolve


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
    result = finish(convolve(rows, matrix[:, None, None]))
    restored = swapped(result.value, (after, len(matrix)))
    return result.with_value(b.reshape(restored, with_size(shape, axis, len(matrix))))
