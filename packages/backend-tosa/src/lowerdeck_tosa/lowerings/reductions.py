"""Lowerings of reductions over one axis."""

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, ops
from lowerdeck_tosa import rules
from lowerdeck_tosa.emitter import GraphEmitter
from lowerdeck_tosa.schema import Type

EXTREMES = {ops.amax: "REDUCE_MAX", ops.amin: "REDUCE_MIN"}
LOGIC = {ops.amax: "REDUCE_ANY", ops.amin: "REDUCE_ALL"}

_signed_or_boolean = rules.data_is(
    *rules.FLOATS, *rules.INT8_AND_INT16, *rules.INT32_AND_INT64, torch.bool
)


@support_rule
def one_axis(node: Node) -> str | None:
    """The reduction is over one axis."""
    return None if len(node.attrs.axes) == 1 else f"it reduces {len(node.attrs.axes)}"


@lowering(ops.sum, rules=[one_axis, rules.floats_or_int32])
def sum_(out: GraphEmitter, node: Node) -> None:
    out.result(node, "REDUCE_SUM", *node.inputs, axis=node.attrs.axes[0])


@lowering(*EXTREMES, rules=[one_axis, _signed_or_boolean])
def extreme(out: GraphEmitter, node: Node) -> None:
    (x,), (axis,) = node.inputs, node.attrs.axes
    names = LOGIC if x.dtype == torch.bool else EXTREMES
    out.result(node, names[node.op], x, axis=axis)


@lowering(ops.argmax, rules=[rules.floats_or_int8_int16])
def argmax(out: GraphEmitter, node: Node) -> None:
    (x,), (axis,) = node.inputs, node.attrs.axes
    shape = x.type.max_shape[:axis] + x.type.max_shape[axis + 1 :]
    out.bind(node.output, out.operator("ARGMAX", [x], shape, Type.INT32, axis=axis))
