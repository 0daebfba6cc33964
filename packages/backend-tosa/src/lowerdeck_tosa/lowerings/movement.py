"""Lowerings of operators that move, select or create elements."""

import math

import torch

from lowerdeck.backend import lowering, support_rule, unit_steps
from lowerdeck.ir import Node, ops
from lowerdeck_tosa import rules, schema
from lowerdeck_tosa.emitter import GraphEmitter, Tensor
from lowerdeck_tosa.schema import Type


@lowering(ops.reshape, exempt_from=[rules.rank_fits])
def reshape(out: GraphEmitter, node: Node) -> None:
    """Lower a reshape of any rank. Only another reshape can read a result of more than 6 axes, and
    the emitter merges the two.
    """
    out.bind(node.output, node.inputs[0])


@lowering(ops.transpose)
def transpose(out: GraphEmitter, node: Node) -> None:
    out.result(node, "TRANSPOSE", *node.inputs, order=node.attrs.order)


@lowering(ops.broadcast)
def broadcast(out: GraphEmitter, node: Node) -> None:
    (x,) = node.inputs
    repeats = (new // old for old, new in zip(x.type.max_shape, node.attrs.shape, strict=True))
    out.result(node, "TILE", x, out.shape(repeats))


@lowering(ops.slice, rules=[unit_steps])
def slice_(out: GraphEmitter, node: Node) -> None:
    starts, sizes = out.shape(node.attrs.starts), out.shape(node.attrs.sizes)
    out.result(node, "SLICE", *node.inputs, starts, sizes)


@lowering(ops.concat)
def concat(out: GraphEmitter, node: Node) -> None:
    axis, shape = node.attrs.axis, node.output.type.max_shape

    def join(parts: list[Tensor]) -> Tensor:
        length = sum(part.shape[axis] for part in parts)
        return out.operator("CONCAT", parts, (*shape[:axis], length, *shape[axis + 1 :]), axis=axis)

    parts, most = list(map(out.tensor, node.inputs)), schema.MAX_CONCAT_PARTS
    while len(parts) > most:
        parts = [join(parts[start : start + most]) for start in range(0, len(parts), most)]
    out.bind(node.output, join(parts))


@support_rule
def fill_fits(node: Node) -> str | None:
    """An integer padding value fits in int32."""
    fits = node.output.dtype.is_floating_point or -(2**31) <= node.attrs.value < 2**31
    return None if fits else f"it is {node.attrs.value}"


@lowering(ops.pad, rules=[fill_fits])
def pad(out: GraphEmitter, node: Node) -> None:
    sides = out.shape(side for pair in node.attrs.padding for side in pair)
    fill = out.scalar(node.attrs.value, schema.TYPES[node.output.dtype])
    out.result(node, "PAD", *node.inputs, sides, fill)


@lowering(ops.iota)
def iota(out: GraphEmitter, node: Node) -> None:
    out.bind(node.output, out.constant(torch.arange(node.attrs.size), Type.INT32))


@support_rule
def not_boolean(node: Node) -> str | None:
    """The data is not boolean."""
    return "it is boolean" if node.output.dtype == torch.bool else None


def _table_and_indices(out: GraphEmitter, node: Node) -> tuple[Tensor, Tensor]:
    """Reshape the data to [before, axis, after], and repeat the indices to [before, count]."""
    x, indices, axis = *node.inputs[:2], node.attrs.axis
    shape, count = x.type.max_shape, indices.type.max_elements
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    rows = out.reshape(indices, (1, count))
    if before > 1:
        rows = out.operator("TILE", [rows, out.shape((before, 1))], (before, count))
    return out.reshape(x, (before, shape[axis], after)), rows


@lowering(ops.take, rules=[not_boolean])
def take(out: GraphEmitter, node: Node) -> None:
    table, rows = _table_and_indices(out, node)
    out.bind(node.output, out.operator("GATHER", [table, rows], (*rows.shape, table.shape[2])))


@support_rule
def no_fill(node: Node) -> str | None:
    """The operator does not write one value at several computed indices, which may repeat."""
    return "it does" if rules.fill_of(node) else None


@lowering(ops.put, rules=[not_boolean, no_fill])
def put(out: GraphEmitter, node: Node) -> None:
    table, rows = _table_and_indices(out, node)
    values = out.reshape(node.inputs[2], (*rows.shape, table.shape[2]))
    out.bind(node.output, out.operator("SCATTER", [table, rows, values], table.shape))
