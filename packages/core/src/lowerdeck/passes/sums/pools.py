"""Rewrites average pools as the sums of their windows, divided by their counts."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Precision, Value, ops, with_size
from lowerdeck.ir.ops.movement import Padding
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.rewriting import Replacement, rewrite
from lowerdeck.passes.sums.limits import is_long_sum, is_plain_float32, needs_division
from lowerdeck.passes.sums.trees import ones_along

_MOST_TAPS = 25
"""Depthwise kernels are fast up to this many taps. A larger window is summed in several steps."""
_TAPS_OF_A_STEP = 16


@rewrite(ops.avg_pool)
def avg_pool_by_sums(b: Builder, node: Node) -> Replacement:
    """Compute a float32 average pool as window sums and a division, if it is padded or its last
    bit matters.
    """
    is_needed = any(map(any, node.attrs.padding)) or needs_division(node)
    return _divided_sums(b, node) if _is_whole_float_pool(node) and is_needed else None


@rewrite(ops.avg_pool)
def long_pool_by_sums(b: Builder, node: Node) -> Replacement:
    """Compute a float32 average pool with a large window by summing one axis at a time."""
    return _divided_sums(b, node) if _is_whole_float_pool(node) and is_long_sum(node) else None


@rewrite(ops.avg_pool, ops.mul)
def staged_pool_by_sums(b: Builder, node: Node) -> Replacement:
    """Compute an average pool that import split into stages by summing in each, and dividing once.

    Import turns a 3-D pool into two pools, and a pool with `divisor_override` into a pool and a
    multiplication.
    """
    stages = _stages(node)
    if len(stages) < 2 or node is not stages[-1]:
        return None
    x, divisor = stages[0].inputs[0], 1.0
    for stage in stages:
        if stage.op is ops.avg_pool:
            x = _window_sums(b, x, **vars(stage.attrs))
            divisor *= math.prod(stage.attrs.window)
        elif stage.op is ops.mul:
            divisor /= uniform(stage.inputs[1]) or 1
        else:
            x = b.like(stage, x)
    if not math.isclose(divisor, round(divisor), rel_tol=1e-6):
        # These nodes are only some of the stages, or were rewritten since import.
        return None
    return x if round(divisor) == 1 else b.div(x, float(round(divisor)))


def _is_whole_float_pool(pool: Node) -> bool:
    """Return whether a pool is float32, and is not one of several stages of a PyTorch pool."""
    return is_plain_float32(pool) and len(_stages(pool)) < 2


def _stages(node: Node) -> list[Node]:
    """Return the chain of nodes around `node` that one unpadded average pool was imported as."""

    def is_stage(other: Node) -> bool:
        if other.origin.identity is not node.origin.identity or not is_plain_float32(other):
            return False
        if other.op is ops.avg_pool:
            return not any(map(any, other.attrs.padding))
        is_scaling = other.op is ops.mul and bool(uniform(other.inputs[1]))
        return is_scaling or other.op in (ops.reshape, ops.transpose)

    if Precision.POOL_STAGE not in node.precision or not is_stage(node):
        return []
    chain = [node]
    while (earlier := chain[0].inputs[0].producer) and is_stage(earlier):
        chain.insert(0, earlier)
    while (later := chain[-1].output.only_user) and is_stage(later):
        chain.append(later)
    pools = [i for i, stage in enumerate(chain) if stage.op is ops.avg_pool]
    products = [i for i, stage in enumerate(chain) if stage.op is ops.mul]
    return chain[pools[0] : max(pools + products) + 1] if pools else []


def _divided_sums(b: Builder, pool: Node) -> Value:
    (x,), attrs = pool.inputs, pool.attrs
    counts: Value | int = math.prod(attrs.window)
    if any(map(any, attrs.padding)):
        # Padding is left out of the count, which is the product of one count for each axis.
        rows, columns = (_counts_along(b, pool, axis) for axis in (1, 2))
        counts = b.mul(rows, columns)
    return b.div(_window_sums(b, x, attrs.window, attrs.stride, attrs.padding), counts)


def _window_sums(
    b: Builder, x: Value, window: Sequence[int], stride: Sequence[int], padding: Padding
) -> Value:
    """Sum each window of a channels-last image that is padded with zeros."""
    if math.prod(window) <= _MOST_TAPS:
        return _convolved_with_ones(b, x, window, stride, padding)
    for axis, geometry in enumerate(zip(window, stride, padding, strict=True), start=1):
        x = _sums_along(b, x, axis, *geometry)
    return x


def _counts_along(b: Builder, pool: Node, axis: int) -> Value:
    """Count the input elements, without padding, in each of a pool's windows along one axis."""
    (x,), attrs = pool.inputs, pool.attrs
    if isinstance(size := x.shape[axis], int):
        ones = b.constant(torch.ones(*(size if a == axis else 1 for a in range(4)), dtype=x.dtype))
    else:
        ones = ones_along(b, x, axis)
    geometry = attrs.window[axis - 1], attrs.stride[axis - 1], attrs.padding[axis - 1]
    return _sums_along(b, ones, axis, *geometry)


def _sums_along(
    b: Builder, x: Value, axis: int, window: int, stride: int, padding: tuple[int, int]
) -> Value:
    """Sum each window along one axis."""
    if window == stride == 1:
        return x
    if isinstance(size := x.shape[axis], int):
        count = (size + sum(padding) - window) // stride + 1
        if stride == window or count == 1:
            # Windows that do not overlap can be reshaped into an axis of their own.
            covered = b.narrow(b.pad_axis(x, axis, *padding), axis, 0, count * window)
            windows = b.reshape(covered, with_size(x.shape, axis, count, window))
            return b.squeeze(b.sum(windows, axes=[axis + 1]), axis + 1)
        if stride == 1 and window > _MOST_TAPS:
            return _moving_sums(b, b.pad_axis(x, axis, *padding), axis, window, spacing=1)
    return _convolved_along(b, x, axis, window, stride, padding)


def _moving_sums(b: Builder, x: Value, axis: int, window: int, spacing: int) -> Value:
    """Sum `window` elements that lie `spacing` apart, from every position of a static axis."""
    if window <= _MOST_TAPS:
        return x if window == 1 else _convolved_along(b, x, axis, window, dilation=spacing)
    groups, rest = divmod(window, _TAPS_OF_A_STEP)
    length, skipped = x.shape[axis], (window - rest) * spacing
    head = b.narrow(x, axis, 0, length - rest * spacing)
    partial = _moving_sums(b, head, axis, _TAPS_OF_A_STEP, spacing)
    sums = _moving_sums(b, partial, axis, groups, _TAPS_OF_A_STEP * spacing)
    if not rest:
        return sums
    tail = b.narrow(x, axis, skipped, length - skipped)
    return b.add(sums, _moving_sums(b, tail, axis, rest, spacing))


def _convolved_along(
    b: Builder,
    x: Value,
    axis: int,
    window: int,
    stride: int = 1,
    padding: tuple[int, int] = (0, 0),
    dilation: int = 1,
) -> Value:
    if axis == 1:
        return _convolved_with_ones(
            b, x, (window, 1), (stride, 1), (padding, (0, 0)), (dilation, 1)
        )
    return _convolved_with_ones(b, x, (1, window), (1, stride), ((0, 0), padding), (1, dilation))


def _convolved_with_ones(
    b: Builder,
    x: Value,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Padding,
    dilation: Sequence[int] = (1, 1),
) -> Value:
    batch, height, width, channels = x.shape
    if not isinstance(channels, int):
        # A filter has a static number of channels, so dynamic ones join the batch.
        planes = b.reshape(b.transpose(x, (0, 3, 1, 2)), (batch * channels, height, width, 1))
        sums = _convolved_with_ones(b, planes, window, stride, padding, dilation)
        return b.transpose(b.reshape(sums, (batch, channels, *sums.shape[1:3])), (0, 2, 3, 1))
    ones = b.constant(torch.ones(channels, *window, 1, dtype=x.dtype))
    return b.conv(
        x,
        ones,
        b.zero_bias(ones),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=channels,
    )
