"""The quantization schemes that XNNPACK takes."""

import torch

from lowerdeck.backend import Scheme
from lowerdeck.ir import Builder, Node, Quantization, ops, with_size
from lowerdeck.passes import Replacement, rewrite, uniform

_INT8 = Quantization(torch.int8, axis=0)
_INT4_BLOCKS = Quantization(torch.int8, axis=0, block=32, bits=4)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_CHANNELS_PER_STEP = 8
"""The int8 kernels read this many channels at a time, however few a pixel has."""


@rewrite(ops.conv)
def fold_stride_into_channels(b: Builder, node: Node) -> Replacement:
    """With few channels, the columns of one stride are read as one pixel: fewer, fuller taps."""
    (x, weight, bias), attrs, axis = node.inputs, node.attrs, node.output.rank - 2
    stride, (width, channels) = attrs.stride[-1], x.type.max_shape[axis:]
    is_plain = attrs.groups == 1 and attrs.dilation[-1] == 1 and weight.is_constant
    is_narrow = stride > 1 and channels * stride <= _CHANNELS_PER_STEP
    if not (is_plain and is_narrow and isinstance(x.shape[axis], int)) or width % stride:
        return None
    # Zeros around the filter make it begin and end where a group of columns does.
    window, lead = weight.type.max_shape[axis], -attrs.padding[-1][0] % stride
    taps, before = -(-(lead + window) // stride), (attrs.padding[-1][0] + lead) // stride
    after = node.output.type.max_shape[axis] - 1 + taps - width // stride - before
    if taps >= window or after < 0:
        return None
    filters = b.pad_axis(weight, axis, lead, taps * stride - lead - window)
    return b.like(
        node,
        b.reshape(x, with_size(x.shape[:-1], axis, width // stride, channels * stride)),
        b.reshape(filters, with_size(weight.shape[:-1], axis, taps, channels * stride)),
        bias,
        stride=(*attrs.stride[:-1], 1),
        padding=(*attrs.padding[:-1], (before, after)),
    )


def _is_reduction(node: Node) -> bool:
    """A sum or mean that is written as a layer. Inside a norm, it must be precise."""
    return node.op is ops.linear and node.origin.is_piece and bool(uniform(node.inputs[1]))


def _needs_precision(node: Node) -> bool:
    """A recurrence would compound the rounding of its gates from step to step."""
    return _is_reduction(node) or node.origin.op in _RECURRENT


SCHEMES = [
    Scheme(
        "int8", torch.int8, decompositions=[fold_stride_into_channels], stays_float=_needs_precision
    ),
    Scheme("dynamic-int8", is_dynamic=True, stays_float=_is_reduction),
    Scheme(
        "dynamic-int4", is_dynamic=True, weights=[_INT4_BLOCKS, _INT8], stays_float=_is_reduction
    ),
    Scheme("fp16", weights=[Quantization(torch.float16)], stays_float=_is_reduction),
]
