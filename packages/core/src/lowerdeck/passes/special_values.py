"""Proves where a graph cannot hold infinity or NaN, so that targets can omit guards there."""

import math
from dataclasses import dataclass

import torch

from lowerdeck.ir import Node, Trait, Value, ops
from lowerdeck.ir.ops.layers import LAYERS

_SEARCH_DEPTH = 24
_LARGEST = torch.finfo(torch.float32).max
_LEAST_MIXED_CHANNELS = 16
_SELECTIONS = (ops.abs, ops.neg, ops.amax, ops.amin, ops.max_pool, ops.maximum, ops.minimum)


@dataclass(frozen=True)
class _Bound:
    size: float = math.inf
    """An upper bound on the magnitude of every element that is not NaN."""
    has_nan: bool = True


def may_hold_nan(value: Value) -> bool:
    """Return whether a value may hold NaN. False means that it is proved not to."""
    return _bound(value, _SEARCH_DEPTH, {}).has_nan


def largest_magnitude(value: Value) -> float:
    """Return an upper bound on the magnitudes of a value's elements that are not NaN."""
    return _bound(value, _SEARCH_DEPTH, {}).size


def may_receive_infinity(value: Value, layers: int = 2) -> bool:
    """Return whether infinity or NaN can reach a value without first passing `layers` layers.

    The first layer spreads an infinity over its channels. The second adds those up with weights of
    both signs, which gives NaN. How layers treat NaN is a documented limit of every target, so
    values behind two layers need no guard.
    """
    bounds: dict[Value, _Bound] = {}
    pending, seen = [(value, layers)], set()
    while pending:
        x, needed = item = pending.pop()
        if item in seen or not needed:
            continue
        bound = _bound(x, _SEARCH_DEPTH, bounds)
        if bound.size <= _LARGEST and not bound.has_nan:
            continue
        seen.add(item)
        if not (node := x.producer) or _makes_infinity(node):
            return True
        # A bounded value, as after a clamp, can hold only NaN, for which one layer is enough.
        needed = 1 if bound.size <= _LARGEST else needed
        if node.op in LAYERS:
            channels = node.inputs[1].type.max_shape[-1]
            counts = needed == 1 or channels >= _LEAST_MIXED_CHANNELS
            pending.append((node.inputs[0], needed - counts))
        else:
            pending += [(operand, needed) for operand in node.inputs]
    return False


def is_globally_pooled(image: Value) -> bool:
    """Return whether an image reaches the outputs only through a mean over all of its pixels.

    It then makes no difference which of the pixels hold a NaN.
    """
    pending, seen = list(image.users), set(image.users)
    while pending:
        node = pending.pop()
        if node.op in (ops.mean, ops.avg_pool) and node.output.shape[1:-1] == (1, 1):
            continue
        keeps_pixels = node.op in (ops.conv, ops.linear, ops.max_pool, ops.avg_pool, ops.concat)
        if not keeps_pixels and Trait.ELEMENTWISE not in node.op.traits:
            return False
        fresh = node.output.users.keys() - seen
        seen |= fresh
        pending += fresh
    return True


def _makes_infinity(node: Node) -> bool:
    """Return whether a node can turn finite numbers into infinity, as log(0) does."""
    if node.op is ops.pad:
        return math.isinf(node.attrs.value)
    return node.op in (ops.log, ops.exp, ops.pow) or (
        node.op is ops.div and not node.inputs[1].is_constant
    )


def _bound(value: Value, depth: int, known: dict[Value, _Bound]) -> _Bound:
    if value not in known:
        known[value] = _own_bound(value) or (
            _derived_bound(value.producer, depth - 1, known)
            if value.producer and depth
            else _Bound()
        )
    return known[value]


def _own_bound(value: Value) -> _Bound | None:
    """Return the bound that follows from a value's type or constant data, if there is one."""
    if value.quant and not value.quant.is_dynamic and not value.dtype.is_floating_point:
        return _Bound(float(value.quant.scales.max()) * 2.0 ** (8 * value.dtype.itemsize), False)
    if value.quant and value.data is None:
        return None
    if not value.dtype.is_floating_point:
        return _Bound(1 if value.dtype == torch.bool else 2.0 ** (8 * value.dtype.itemsize), False)
    if (data := value.real_data) is None:
        return None
    size = float(data.abs().max()) if data.numel() else 0.0
    return _Bound() if math.isnan(size) else _Bound(size, False)


def _derived_bound(node: Node, depth: int, known: dict[Value, _Bound]) -> _Bound:
    """Return the bound on a node's result that follows from the bounds on its inputs."""
    op, first = node.op, _bound(node.inputs[0], depth, known)
    if op is ops.clamp:
        low, high = node.attrs.low, node.attrs.high
        limits = (-first.size if low is None else low, first.size if high is None else high)
        return _Bound(max(map(abs, limits)), first.has_nan)
    if op in (ops.sigmoid, ops.tanh):
        return _Bound(1, first.has_nan)
    if op in LAYERS and first.size > _LARGEST:
        # This spares a scan of the weights.
        return _Bound()
    data = [x for x in node.inputs if x is node.inputs[0] or x.dtype.is_floating_point or x.quant]
    bounds = [_bound(x, depth, known) for x in data]
    sizes, has_nan = [each.size for each in bounds], any(each.has_nan for each in bounds)
    if op is ops.pad:
        return _Bound(max(*sizes, abs(node.attrs.value)), has_nan or math.isnan(node.attrs.value))
    if Trait.MOVEMENT in op.traits or op in (*_SELECTIONS, ops.where):
        return _Bound(max(sizes), has_nan)
    terms = node.op.steps_per_element(node) if node.op.steps_per_element else 1
    if op in (ops.cast, ops.dequantize, ops.mean, ops.avg_pool, ops.resize_bilinear):
        size = sizes[0]
    elif op in (ops.add, ops.sub, ops.sum):
        size = sum(sizes) * terms
    elif op in (ops.mul, ops.resample, ops.conv, ops.linear):
        size = sizes[0] * sizes[1] * terms + sum(sizes[2:])
    elif op is ops.div and (divisor := node.inputs[1].data) is not None and divisor.all():
        size = sizes[0] / float(divisor.abs().min())
    else:
        return _Bound()
    # Arithmetic on finite numbers makes no NaN, unless it overflows.
    is_finite = size <= torch.finfo(node.output.type.real.dtype).max
    return _Bound(size, has_nan) if is_finite else _Bound()
