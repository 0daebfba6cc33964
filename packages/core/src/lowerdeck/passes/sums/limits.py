"""Decides which sums are too long for one accumulator, and which means must be exact."""

import math

import torch

from lowerdeck.ir import Dim, Node, Precision, Value, dims, ops
from lowerdeck.ir.ops.layers import LAYERS

_MOST_TERMS = 256
_MOST_TERMS_ON_HOT_PATH = 1024
"""The limit for operators that a model runs for every token, where more nodes would cost time."""
MOST_TERMS_IN_LAYER = 4096
"""The most products that a layer adds in one accumulator. A sum that only layers read may be as
long, since they would hide any better accuracy.
"""


def is_plain_float32(node: Node) -> bool:
    """Return whether a node's tensors are all non-empty float32."""
    types = [value.type for value in (*node.inputs, *node.outputs)]
    return all(type.dtype == torch.float32 and type.max_elements for type in types)


def is_long_sum(node: Node) -> bool:
    """Return whether a sum, mean or average pool has too many terms for one float32 accumulator."""
    terms = dims.upper(_term_count(node))
    if terms <= (_MOST_TERMS_ON_HOT_PATH if Precision.FAST_SUM in node.precision else _MOST_TERMS):
        return False
    return terms > MOST_TERMS_IN_LAYER or not _is_rounded_anyway(node.output)


def needs_division(node: Node) -> bool:
    """Return whether a mean or average pool must divide by its count.

    It may multiply by the reciprocal instead if that is exact, or if later rounding hides the
    error.
    """
    count = _term_count(node)
    is_padded = node.op is ops.avg_pool and any(map(any, node.attrs.padding))
    has_exact_reciprocal = isinstance(count, int) and count.bit_count() == 1 and not is_padded
    return not has_exact_reciprocal and not _is_rounded_anyway(node.output)


def has_whole_weights(layer: Node) -> bool:
    """Return whether a layer's weights are all integers, so that it adds integers exactly."""
    weights = layer.inputs[1].data
    if weights is None or layer.inputs[1].quant:
        return False
    # For a trained layer the first filter already decides, which saves reading the others.
    return all(torch.equal(part, part.round()) for part in (weights[:1], weights))


def _term_count(node: Node) -> Dim:
    if node.op is ops.avg_pool:
        return int(math.prod(node.attrs.window))
    return dims.product(node.inputs[0].shape[axis] for axis in node.attrs.axes)


def _is_rounded_anyway(value: Value) -> bool:
    """Return whether only trained layers, quantization or a norm's square root read a value.

    Their own rounding error hides an error in the value's last bits.
    """
    return all(map(_hides_last_bits, value.users))


def _hides_last_bits(reader: Node) -> bool:
    if reader.op in (ops.reshape, ops.transpose, ops.concat):
        return _is_rounded_anyway(reader.output)
    if reader.op is ops.add and reader.inputs[1].is_constant:
        return all(user.op in (ops.sqrt, ops.rsqrt) for user in reader.output.users)
    if reader.op in LAYERS:
        return reader.inputs[1].is_constant and not has_whole_weights(reader)
    return reader.op is ops.quantize
