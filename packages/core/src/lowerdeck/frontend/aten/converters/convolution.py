"""Convolutions. Each becomes a channels-last convolution between two transposes."""

from collections.abc import Callable, Sequence

from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, per_axis
from lowerdeck.ir import Builder, Value
from lowerdeck.ir.ops.spatial import channels_first_order, channels_last_order

Sizes = Sequence[int]


def in_channels_last(
    b: Builder, x: Value, spatial_axes: int, layer: Callable[[Value], Value]
) -> Value:
    """Apply a channels-last layer to channels-first data, with or without a batch axis."""
    rank = spatial_axes + 2
    result = layer(b.transpose(b.with_rank(x, rank), channels_last_order(rank)))
    return b.squeeze(b.transpose(result, channels_first_order(rank)), *range(rank - x.rank))


@converts("convolution")
def convolution(
    b: CallBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Value:
    count = weight.rank - 2
    decline_unless(weight.type.is_static)
    stride, dilation = per_axis(stride, count), per_axis(dilation, count)
    if isinstance(padding, str):
        window = weight.type.max_shape[2:]
        totals = [(k - 1) * d * (padding == "same") for k, d in zip(window, dilation, strict=True)]
        pairs = [(total // 2, total - total // 2) for total in totals]
    else:
        extras = per_axis(output_padding if transposed else 0, count)
        pairs = [
            (side, side - extra)
            for side, extra in zip(per_axis(padding, count), extras, strict=True)
        ]
    if transposed:
        # PyTorch stores a transposed convolution's filters as [inputs, outputs per group, *window].
        grouped = b.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
        weight = b.flatten(b.swap_axes(grouped, 1, 2), 0, 2)
    filters = b.transpose(b.promote(weight), channels_last_order(weight.rank))
    bias = b.promote(bias) if bias else b.zero_bias(filters)
    layer = b.conv_transpose if transposed else b.conv
    attrs = {"stride": stride, "padding": pairs, "dilation": dilation, "groups": groups}
    return in_channels_last(b, b.promote(x), count, lambda x: layer(x, filters, bias, **attrs))


@converts("conv1d", "conv2d", "conv3d")
def conv(
    b: CallBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes | str,
    dilation: Sizes,
    groups: int,
) -> Value:
    return convolution(b, x, weight, bias, stride, padding, dilation, False, [0], groups)


@converts("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def conv_transpose(
    b: CallBuilder,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    output_padding: Sizes,
    groups: int,
    dilation: Sizes,
) -> Value:
    return convolution(b, x, weight, bias, stride, padding, dilation, True, output_padding, groups)
