"""Lowerings of reductions, each reshaped to the one shape in which the NPU computes it.

Left to do that reshaping itself, Vela wrongly drops a slice that precedes the reduction.
"""

import math

from lowerdeck.backend import Lowering, SupportRule, lowering, support_rule
from lowerdeck.ir import Node, ops
from lowerdeck_ethosu.emitter import NpuEmitter
from lowerdeck_ethosu.rules import few_axes
from lowerdeck_tosa.api import Tensor, Type

_NUMERIC_OPERATORS = {ops.amax: "REDUCE_MAX", ops.amin: "REDUCE_MIN"}
_BOOLEAN_OPERATORS = {ops.amax: "REDUCE_ANY", ops.amin: "REDUCE_ALL"}
_WIDTH = 2


@support_rule
def one_long_axis(node: Node) -> str | None:
    """The reduction is over one axis, which has more than one element."""
    sizes = [node.inputs[0].shape[axis] for axis in node.attrs.axes]
    return None if len(sizes) == 1 and sizes != [1] else f"the sizes are {sizes}"


@support_rule
def innermost(node: Node) -> str | None:
    """Only axes of size 1 follow the reduced axis."""
    x, axis = node.inputs[0], node.attrs.axes[-1]
    return None if set(x.shape[axis + 1 :]) <= {1} else f"it is axis {axis} of {x.type}"


def _along_width(out: NpuEmitter, node: Node) -> tuple[Tensor, int, int]:
    """Reshape the operand so that the reduced axis is its width. Also return height and depth."""
    shape, (axis,) = node.inputs[0].type.max_shape, node.attrs.axes
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return out.reshape(node.inputs[0], (1, before, shape[axis], after)), before, after


def extremes(data_rule: SupportRule) -> Lowering:
    @lowering(*_NUMERIC_OPERATORS, rules=[data_rule, one_long_axis], exempt_from=[few_axes])
    def extreme(out: NpuEmitter, node: Node) -> None:
        x, before, after = _along_width(out, node)
        names = _BOOLEAN_OPERATORS if x.type is Type.BOOL else _NUMERIC_OPERATORS
        out.bind(node.output, out.operator(names[node.op], [x], (1, before, 1, after), axis=_WIDTH))

    return extreme


def argmax_along_width(*rules: SupportRule) -> Lowering:
    @lowering(ops.argmax, rules=[*rules, one_long_axis], exempt_from=[few_axes])
    def argmax(out: NpuEmitter, node: Node) -> None:
        x, before, after = _along_width(out, node)
        indices = out.operator("ARGMAX", [x], (1, before, after), Type.INT32, axis=_WIDTH)
        out.bind(node.output, indices)

    return argmax


def sums(*rules: SupportRule) -> Lowering:
    @lowering(ops.sum, rules=[*rules, one_long_axis, innermost], exempt_from=[few_axes])
    def sum_(out: NpuEmitter, node: Node) -> None:
        shape, (axis,) = node.inputs[0].type.max_shape, node.attrs.axes
        rows = (1, math.prod(shape[: max(axis - 1, 0)]), shape[axis - 1] if axis else 1)
        x = out.reshape(node.inputs[0], (*rows, shape[axis]))
        out.bind(node.output, out.operator("REDUCE_SUM", [x], (*rows, 1), axis=len(rows)))

    return sum_
