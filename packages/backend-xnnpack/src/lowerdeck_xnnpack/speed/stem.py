"""Speeds up the first convolution of an int8 network, which reads few channels."""

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, fold_columns_into_channels, rewrite

_CHANNELS_PER_STEP = 8
"""The int8 kernels read this many channels at a time, however few a pixel has."""


@rewrite(ops.conv)
def fold_stride_into_channels(b: Builder, node: Node) -> Replacement:
    """Fold the columns of one stride into the channels, giving fewer taps of more channels."""
    (x, weight, _), attrs, axis = node.inputs, node.attrs, node.output.rank - 2
    stride, (width, channels) = attrs.stride[-1], x.type.max_shape[axis:]
    is_plain = attrs.groups == 1 and attrs.dilation[-1] == 1 and weight.is_constant
    is_narrow = stride > 1 and channels * stride <= _CHANNELS_PER_STEP
    if not (is_plain and is_narrow and isinstance(x.shape[axis], int)) or width % stride:
        return None
    folded = fold_columns_into_channels(b, node)
    assert folded.producer
    columns, taps = (value.type.max_shape[axis] for value in folded.producer.inputs[:2])
    # Cropping the input would cost a copy.
    is_cropped = columns * stride < width
    return folded if taps < weight.type.max_shape[axis] and not is_cropped else None
