"""The Ethos-U backend's own operators, which its rewrites introduce after legalization."""

import torch

from lowerdeck.ir import TensorType, operator


def _repeated_type(x: TensorType, *, factors: tuple[int, int]) -> TensorType:
    batch, height, width, depth = x.max_shape
    return x.with_shape((batch, height * factors[0], width * factors[1], depth))


@operator(_repeated_type)
def repeat_pixels(x: torch.Tensor, *, factors: tuple[int, int]) -> torch.Tensor:
    """Repeat each row and each column of a channels-last image, as nearest upsampling does."""
    return x.repeat_interleave(factors[0], 1).repeat_interleave(factors[1], 2)
