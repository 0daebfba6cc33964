"""Imports `as_strided`, the one view that addresses memory and not its argument's elements."""

import torch

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aliasing import View
from lowerdeck.frontend.symbolic.sizes import SizeReader
from lowerdeck.ir import Builder, Dim, Origin, Value, dims


def strided_view(
    root: torch.Tensor, result: torch.Tensor, sizes: SizeReader, origin: Origin
) -> View:
    """Return the view of `root`, which owns the memory, with the strides and offset of `result`."""
    root_shape = sizes.type_of(root).shape
    root_strides = [sizes.size(step) for step in root.stride()]
    memory_order = sorted(range(root.dim()), key=lambda axis: -dims.upper(root_strides[axis]))
    extent: Dim = 1
    for axis in reversed(memory_order):
        if root_shape[axis] != 1 and root_strides[axis] != extent:
            raise UnsupportedError(
                f"`as_strided` reads a tensor whose memory has gaps.\n  {origin}\n"
                "  Call `.contiguous()` on it first."
            )
        extent *= root_shape[axis]
    offset = sizes.size(result.storage_offset()) - sizes.size(root.storage_offset())
    axes = list(zip(sizes.type_of(result).shape, map(sizes.size, result.stride()), strict=True))

    def read(b: Builder, whole: Value) -> Value:
        positions = b.tensor(offset, torch.int64)
        for size, stride in axes:
            positions = b.add(
                b.unsqueeze(positions, positions.rank), b.mul(b.iota(size=size), stride)
            )
        return b.take(b.flatten(b.transpose(whole, memory_order)), positions, axis=0)

    return View(read)
