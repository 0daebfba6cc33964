"""Upper bounds on the scratch memory of nnlib's kernels, which depends on shapes alone.

They cover both cores, in the releases that docs/hifi.md names. The generated `NAME_init` checks
them against the library's own `getsize` functions, and the stand-ins ask for exactly this much.
"""

import math
from typing import NamedTuple

import torch

from lowerdeck.backend import align
from lowerdeck.c_folder import Scratch
from lowerdeck_hifi.axes import Sizes

CHANNELS_LAST = 0

# nnlib's codes for types. A kernel without zero points takes the number of bits instead.
_FLOAT, _ASYM8U, _ASYM8S, _SYM8S, _ASYM16S, _SYM16S = -1, -3, -4, -5, -7, -8
_LAYER_DATA = {
    torch.float32: _FLOAT,
    torch.uint8: _ASYM8U,
    torch.int8: _ASYM8S,
    torch.int16: _SYM16S,
}
_LAYER_WEIGHTS = {
    torch.float32: _FLOAT,
    torch.uint8: _ASYM8U,
    torch.int8: _SYM8S,
    torch.int16: _SYM8S,
}
_POOL_DATA = {torch.float32: _FLOAT, torch.uint8: _ASYM8U, torch.int8: 8, torch.int16: 16}
_REDUCED_DATA = {torch.int8: _ASYM8S, torch.int16: _ASYM16S}


class Window(NamedTuple):
    """The geometry of a convolution or pool over one image, in the order of nnlib's arguments."""

    height: int
    width: int
    channels: int
    kernel_height: int
    kernel_width: int
    x_stride: int
    y_stride: int
    left: int
    top: int
    out_height: int
    out_width: int

    def arguments_with(self, count: int) -> Sizes:
        """Return a convolution's arguments, which have a filter count after the kernel's size."""
        return (*self[:5], count, *self[5:])

    @property
    def padded_height(self) -> int:
        return max(
            self.top + self.height, self.kernel_height + (self.out_height - 1) * self.y_stride
        )

    @property
    def padded_width(self) -> int:
        return max(self.left + self.width, self.kernel_width + (self.out_width - 1) * self.x_stride)


def convolution(w: Window, out_channels: int, dtype: torch.dtype) -> Scratch:
    # nnlib rotates an image of a single row, and runs it as a single column.
    is_row = w.height == w.kernel_height == w.out_height == 1
    rows, columns = (w.padded_width, 1) if is_row else (w.padded_height, w.kernel_width)
    pixels = (rows + 15) * columns
    if is_row and dtype in (torch.uint8, torch.float32):
        # These kernels do not rotate it, although `getsize` assumes that they do. They add rows
        # until the bytes are a multiple of 16, and only HiFi 4 pads the channels first.
        row_bytes = w.kernel_width * w.channels * dtype.itemsize
        pixels = max(pixels, align(w.padded_height, 16 // math.gcd(row_bytes, 16)) * w.kernel_width)
    padded_filter = out_channels * w.kernel_height * w.kernel_width if w.channels % 4 else 0
    size = (pixels + padded_filter) * align(w.channels, 4) * dtype.itemsize
    if dtype == torch.int16:
        filter_rows = w.kernel_width if is_row else w.kernel_height
        size = max(size, out_channels * filter_rows * align(columns * w.channels, 8))
    # Unlike the kernel itself, its `getsize` takes y before x.
    arguments = (
        *w[:5], w.channels, w.y_stride, w.top, w.x_stride, w.left, w.out_height, w.out_width,
        out_channels, _LAYER_DATA[dtype], _LAYER_WEIGHTS[dtype], 1, 1, CHANNELS_LAST,
    )  # fmt: skip
    return Scratch(256 + size, "xa_nn_conv2d_std_getsize", arguments)


def grouped_convolution(w: Window, depth: int, out_channels: int, dtype: torch.dtype) -> Scratch:
    """Return the scratch for groups of `depth` input channels, which nnlib convolves in turn."""
    size = convolution(w._replace(channels=depth), out_channels, dtype).size
    arguments = (
        *w[:5], depth, 1, 1, w.y_stride, w.top, w.x_stride, w.left, w.out_height, w.out_width,
        out_channels, _LAYER_DATA[dtype], _LAYER_WEIGHTS[dtype], CHANNELS_LAST,
    )  # fmt: skip
    return Scratch(size, "xa_nn_conv2d_getsize", arguments)


def depthwise(w: Window, multiple: int, dtype: torch.dtype) -> Scratch:
    per_channel = max((w.padded_height + w.kernel_height) * w.kernel_width * dtype.itemsize, 48)
    size = 256 + align(w.channels * multiple, 16) * per_channel
    arguments = (*w.arguments_with(multiple), _LAYER_DATA[dtype], CHANNELS_LAST)
    return Scratch(size, "xa_nn_conv2d_depthwise_getsize", arguments)


def pool(w: Window, kind: str, dtype: torch.dtype) -> Scratch:
    # An image with a single channel is pooled along whole padded rows.
    depth, columns = (
        (16, w.padded_width + w.kernel_width) if w.channels == 1 else (w.channels, w.width)
    )
    if kind == "maxpool":
        size = 32 + dtype.itemsize * depth * (2 * w.padded_width + w.kernel_width + 32)
    else:
        divisors = w.out_height * w.out_width if dtype.is_floating_point else 0
        size = 128 + 8 * depth * (columns + 1) + 4 * (w.out_height + w.out_width + divisors)
    code = _POOL_DATA[dtype]
    arguments = (w.channels, code, code, w.height, w.width, *w[3:], CHANNELS_LAST, CHANNELS_LAST)
    return Scratch(size, f"xa_nn_{kind}_getsize", arguments)


def reduction(shape: Sizes, axes: Sizes, dtype: torch.dtype, is_mean: bool) -> Scratch:
    size = 32 + 4 * (math.prod(shape) // max(shape[axis] for axis in axes))
    arguments = (_REDUCED_DATA[dtype], shape, len(shape), axes, len(axes), int(is_mean))
    return Scratch(size, "xa_nn_reduce_getsize_nhwc", arguments)


def softmax(length: int) -> Scratch:
    return Scratch(4 * length + 16, "get_softmax_scratch_size", (_ASYM8S, 16, length))


def batch_matmul(
    weight: Sizes, data: Sizes, transposes_weight: bool, dtype: torch.dtype
) -> Scratch:
    """Return room to transpose both operands, which is the most that the kernel could need."""
    size, code = 64 + dtype.itemsize * (math.prod(weight) + math.prod(data)), _LAYER_DATA[dtype]
    arguments = (weight, data, int(transposes_weight), 0, code, code)
    return Scratch(size, "xa_nn_batch_matmul_getsize", arguments)
