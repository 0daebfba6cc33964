"""The first convolution of an int8 network, which reads few channels."""

from lowerdeck.ir import Builder, Node, ops, with_size
from lowerdeck.passes import Replacement, rewrite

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
