"""Lowerings of convolutions, pools, resizing and matrix products, on floats and on integers."""

from collections.abc import Sequence

from lowerdeck.backend import finite_input, lowering, support_rule, two_dimensional
from lowerdeck.ir import Node, Value, ops
from lowerdeck_tosa import rules, schema
from lowerdeck_tosa.emitter import GraphEmitter, Operand, Tensor
from lowerdeck_tosa.schema import Type

_SUMS = {Type.INT8: Type.INT32, Type.INT16: Type.INT48}
_MOST_RESIZE_PHASES = 2048
_MOST_RESIZE_GROWTH = 256
_MOST_RESIZE_SHRINKING = 16


def _sum_type(x: Value) -> Type:
    type = schema.TYPES[x.dtype]
    return _SUMS.get(type, type)


def _zero_point(out: GraphEmitter, node: Node, x: Value, name: str = "zero_point") -> Tensor:
    return out.scalar(vars(node.attrs).get(name, 0), schema.TYPES[x.dtype])


def _reach(node: Node) -> list[int]:
    """Return the window's extent on each axis, dilation included."""
    attrs = vars(node.attrs)
    window = attrs.get("window") or node.inputs[1].type.max_shape[1:-1]
    dilation = attrs.get("dilation", [1] * len(window))
    return [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]


def _fit_windows(out: GraphEmitter, node: Node) -> tuple[Operand, list[int]]:
    """Return the input and its padding, cut to what the windows reach, as TOSA requires."""
    x = node.inputs[0]
    shape, sides = list(x.type.max_shape), []
    axes = zip(_reach(node), node.attrs.stride, node.attrs.padding, strict=True)
    for axis, (reach, stride, (before, _)) in enumerate(axes, start=1):
        covered = (node.output.type.max_shape[axis] - 1) * stride + reach - before
        sides += [before, max(covered - shape[axis], 0)]
        shape[axis] = min(shape[axis], covered)
    if tuple(shape) == x.shape:
        return x, sides
    return out.operator("SLICE", [x, out.shape([0] * x.rank), out.shape(shape)], shape), sides


@support_rule
def window_fits(node: Node) -> str | None:
    """Windows, strides and padding are at most 8192."""
    sides = (side for pair in node.attrs.padding for side in pair if isinstance(side, int))
    largest = max(*_reach(node), *node.attrs.stride, *sides)
    return None if largest <= schema.MAX_WINDOW else f"one is {largest}"


@support_rule
def windows_meet_input(node: Node) -> str | None:
    """At least one window covers some of the input, and not only padding."""
    counts = node.output.type.max_shape[1:-1]
    axes = zip(counts, _reach(node), node.attrs.stride, node.attrs.padding, strict=True)
    is_met = all((count - 1) * step + reach > before for count, reach, step, (before, _) in axes)
    return None if is_met else f"the padding is {node.attrs.padding}"


@support_rule
def plain_or_depthwise(node: Node) -> str | None:
    """The convolution has one group, or one for each input channel."""
    groups = node.attrs.groups
    return None if groups in (1, node.inputs[0].shape[-1]) else f"it has {groups}"


CONV_RULES = [two_dimensional, plain_or_depthwise, window_fits, windows_meet_input]


def _depthwise_filter(out: GraphEmitter, weight: Value, channels: int) -> Tensor:
    """Reorder [outputs, height, width, 1] to [height, width, channels, outputs per channel]."""
    outputs, height, width, _ = weight.type.max_shape
    order, shape = (1, 2, 0, 3), (height, width, channels, outputs // channels)
    if weight.data is not None:
        return out.constant(weight.data.permute(order).reshape(shape), schema.TYPES[weight.dtype])
    moved = out.operator("TRANSPOSE", [weight], (height, width, outputs, 1), order=order)
    return out.reshape(moved, shape)


def _convolve(
    out: GraphEmitter, node: Node, name: str, x: Operand, filter: Operand, **geometry: Sequence[int]
) -> None:
    source, weight, bias = node.inputs
    type = _sum_type(source)
    operands = [
        x,
        filter,
        bias if bias.data is None else out.constant(bias.data, type),
        _zero_point(out, node, source),
        _zero_point(out, node, weight, "weight_zero_point"),
    ]
    accumulator = Type.FP32 if source.dtype.is_floating_point else type
    shape = node.output.type.max_shape
    out.bind(
        node.output, out.operator(name, operands, shape, type, accumulator=accumulator, **geometry)
    )


@lowering(ops.conv, rules=[rules.floats, *CONV_RULES])
def conv(out: GraphEmitter, node: Node) -> None:
    (x, pad), weight, attrs = _fit_windows(out, node), node.inputs[1], node.attrs
    geometry = {"pad": pad, "stride": attrs.stride, "dilation": attrs.dilation}
    if attrs.groups == 1:
        _convolve(out, node, "CONV2D", x, weight, **geometry)
    else:
        filter = _depthwise_filter(out, weight, attrs.groups)
        _convolve(out, node, "DEPTHWISE_CONV2D", x, filter, **geometry)


@support_rule
def plain_transposed(node: Node) -> str | None:
    """The convolution has one group and no dilation, and crops less than a window on each side."""
    attrs = node.attrs
    if attrs.groups != 1:
        return f"it has {attrs.groups} groups"
    if set(attrs.dilation) != {1}:
        return f"its dilation is {list(attrs.dilation)}"
    crops_less = all(
        max(pair) < reach for pair, reach in zip(attrs.padding, _reach(node), strict=True)
    )
    return None if crops_less else f"it crops {attrs.padding}"


TRANSPOSED_RULES = [two_dimensional, plain_transposed, window_fits]


@lowering(ops.conv_transpose, rules=[rules.floats, *TRANSPOSED_RULES])
def conv_transpose(out: GraphEmitter, node: Node) -> None:
    pad = [-side for pair in node.attrs.padding for side in pair]
    _convolve(out, node, "TRANSPOSE_CONV2D", *node.inputs[:2], pad=pad, stride=node.attrs.stride)


@support_rule
def dense_window(node: Node) -> str | None:
    """The window has no dilation, and is larger than the padding."""
    if _reach(node) != list(node.attrs.window):
        return f"its dilation is {list(node.attrs.dilation)}"
    axes = zip(node.attrs.padding, node.attrs.window, strict=True)
    is_larger = all(max(pair) < size for pair, size in axes)
    return None if is_larger else f"the padding is {node.attrs.padding}"


POOL_RULES = [dense_window, window_fits]


@lowering(ops.max_pool, rules=[rules.floats_or_int8_int16, *POOL_RULES])
def max_pool(out: GraphEmitter, node: Node) -> None:
    x, pad = _fit_windows(out, node)
    geometry = {"window": node.attrs.window, "stride": node.attrs.stride, "pad": pad}
    out.result(node, "MAX_POOL2D", x, **geometry)


@lowering(ops.avg_pool, rules=[rules.floats, *POOL_RULES])
def avg_pool(out: GraphEmitter, node: Node) -> None:
    (x, pad), zero = _fit_windows(out, node), _zero_point(out, node, node.output)
    geometry = {"window": node.attrs.window, "stride": node.attrs.stride, "pad": pad}
    accumulator = Type.FP32 if node.output.dtype.is_floating_point else Type.INT32
    out.result(node, "AVG_POOL2D", x, zero, zero, **geometry, accumulator=accumulator)


@support_rule
def one_batch_axis(node: Node) -> str | None:
    """The operands are [batch, rows, depth] and [batch, depth, columns]."""
    left, right = node.inputs
    if vars(node.attrs).get("transpose_b"):
        return "the second is transposed"
    fits = left.rank == 3 and left.shape[0] == right.shape[0]
    return None if fits else f"they are {left.type} and {right.type}"


@lowering(ops.matmul, rules=[rules.floats, one_batch_axis])
def matmul(out: GraphEmitter, node: Node) -> None:
    left, right = node.inputs
    zero_points = (
        _zero_point(out, node, left, "left_zero_point"),
        _zero_point(out, node, right, "right_zero_point"),
    )
    shape = node.output.type.max_shape
    out.bind(
        node.output, out.operator("MATMUL", [left, right, *zero_points], shape, _sum_type(left))
    )


def _samplings(node: Node) -> list[tuple[int, int, int]]:
    sizes = node.inputs[0].type.max_shape[1:3], node.output.type.max_shape[1:3]
    return [
        ops.sampling(old, new, node.attrs.align_corners) for old, new in zip(*sizes, strict=True)
    ]


@support_rule
def resize_fits(node: Node) -> str | None:
    """Sizes stay below 16384, grow at most 256 times and shrink less than 16 times, and samples
    fall on a grid of at most 2048 positions per element.
    """
    (x,), result = node.inputs, node.output
    fits = max(*x.type.max_shape[1:3], *result.type.max_shape[1:3]) < 16384 and all(
        phases <= min(_MOST_RESIZE_PHASES, _MOST_RESIZE_GROWTH * step)
        and step < _MOST_RESIZE_SHRINKING * phases
        and -_MOST_RESIZE_SHRINKING * phases <= border < phases
        for (phases, step, _), border in zip(_samplings(node), _borders(node), strict=True)
    )
    return None if fits else f"it takes {x.type} to {result.type}"


def _borders(node: Node) -> list[int]:
    """Return how far the last sample lies past the last element, on each axis."""
    sizes = node.inputs[0].type.max_shape[1:3], node.output.type.max_shape[1:3]
    return [
        (new - 1) * step + offset - (old - 1) * phases
        for old, new, (phases, step, offset) in zip(*sizes, _samplings(node), strict=True)
    ]


@lowering(ops.resize_bilinear, rules=[rules.floats, resize_fits, finite_input])
def resize_bilinear(out: GraphEmitter, node: Node) -> None:
    (x,), samplings = node.inputs, _samplings(node)
    operands: list[Operand] = [
        x,
        out.shape(number for phases, step, _ in samplings for number in (phases, step)),
        out.shape(offset for _, _, offset in samplings),
        out.shape(_borders(node)),
    ]
    shape = node.output.type.max_shape
    out.bind(
        node.output, out.operator("RESIZE", operands, shape, _sum_type(x), mode=schema.BILINEAR)
    )
