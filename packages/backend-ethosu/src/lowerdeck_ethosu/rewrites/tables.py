"""Exact rewrites that let Vela run a 16-bit table as one operation.

A 16-bit `table` gives int32, which a `rescale` narrows to int16. The NPU does both at once. But if
that result is widened again, and Vela cannot fuse the widening into its reader, it merges the two
rescales. On U55 and U65 the table then takes three lookups of 2 kB each, and three more operations.
"""

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.passes import Replacement, rewrite, uniform

_READERS_OF_INT16 = (ops.mul, ops.mul_shift, ops.sum)


@rewrite(*_READERS_OF_INT16)
def widen_for_each_reader(b: Builder, node: Node) -> Replacement:
    """Widen a table's result anew for each product or sum, as Vela fuses no shared widening."""
    if not any(map(_is_widened_lookup, node.inputs)) or not _reads_int16(node):
        return None
    if all(x.is_constant or (x.only_user and node.inputs.count(x) == 1) for x in node.inputs):
        return None
    widenings = (x.producer for x in node.inputs)
    copies = [b.like(each, *each.inputs) for each in widenings if each]
    return b.like(node, *copies, *node.inputs[len(copies) :])


@rewrite(ops.rescale)
def widen_by_product(b: Builder, node: Node) -> Replacement:
    """Widen a table's result by multiplying it by 1, if a reader cannot take it as int16."""
    if not _is_widened_lookup(node.output) or all(map(_reads_int16, node.output.users)):
        return None
    return b.mul(b.like(node, *node.inputs), 1)


def _before_widening(x: Value) -> Value | None:
    """Return the int16 value that `x` is an unscaled int32 copy of, if there is one."""
    widening = x.made_by(ops.rescale)
    if not widening or (widening.inputs[0].dtype, x.dtype) != (torch.int16, torch.int32):
        return None
    source, multiplier, shift = widening.inputs[0], *map(uniform, widening.inputs[1:])
    return source if shift is not None and multiplier == 2**shift else None


def _is_widened_lookup(x: Value) -> bool:
    source = _before_widening(x)
    while source and (view := source.made_by(ops.reshape)):
        source = view.inputs[0]
    narrowing = source.made_by(ops.rescale) if source else None
    return bool(narrowing and narrowing.inputs[0].made_by(ops.table))


def _reads_int16(node: Node) -> bool:
    """Return whether Vela can fuse the widening of all of a node's operands into the node."""
    if node.op not in _READERS_OF_INT16:
        return False
    # The lowering of `mul` stores a constant factor in 16 bits, if it fits.
    factor = node.inputs[1].data if node.op is ops.mul else None
    is_narrow = factor is not None and factor.short().int().equal(factor)
    return all(map(_before_widening, node.inputs[:1] if is_narrow else node.inputs))
