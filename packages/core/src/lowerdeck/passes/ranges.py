"""What can be proved about a value's elements without running the graph."""

import math

import torch

from lowerdeck.ir import Value, dims, ops

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)

_SEARCH_DEPTH = 8
_KEEP_RANGE = (
    ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.take,
    ops.mean, ops.amax, ops.amin, ops.max_pool, ops.avg_pool,
)  # fmt: skip


def value_range(value: Value, depth: int = _SEARCH_DEPTH) -> Range:
    """Bounds on the elements that are not NaN."""
    if value.quant:
        return ANY
    if value.data is not None:
        is_ordered = value.data.numel() and not value.data.is_complex()
        return (value.data.min().item(), value.data.max().item()) if is_ordered else ANY
    if value.dtype == torch.bool:
        return 0, 1
    low, high = _derived_range(value, depth - 1) if value.producer and depth else ANY
    if not value.dtype.is_floating_point and not value.dtype.is_complex:
        limits = torch.iinfo(value.dtype)
        if low < limits.min or high > limits.max:
            return limits.min, limits.max
    return (low, high) if low <= high else ANY


def _derived_range(value: Value, depth: int) -> Range:
    node = value.producer
    assert node
    if node.op in (ops.iota, ops.size_value):
        low, high = dims.bounds(node.attrs.size)
        return (0, high - 1) if node.op is ops.iota else (low, high)
    if node.op in (ops.abs, ops.exp, ops.sigmoid) or (
        node.op is ops.mul and len(set(node.inputs)) == 1
    ):
        return 0, math.inf
    if node.op in _KEEP_RANGE or (
        node.op is ops.cast
        and value.dtype == torch.int64
        and not node.inputs[0].dtype.is_floating_point
    ):
        return value_range(node.inputs[0], depth)
    if node.op is ops.clamp:
        low, high = node.attrs.low, node.attrs.high
        return -math.inf if low is None else low, math.inf if high is None else high
    if node.op is ops.add:
        left, right = (value_range(operand, depth) for operand in node.inputs)
        return left[0] + right[0], left[1] + right[1]
    # Weights come last among the operands, so they are scanned only if the data leaves hope.
    keeps_sign = node.op in (ops.sum, ops.mul, ops.linear)
    if keeps_sign and all(value_range(operand, depth)[0] >= 0 for operand in node.inputs):
        return 0, math.inf
    return ANY
