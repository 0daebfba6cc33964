"""Comparisons, `where` and logic as arithmetic on 0 and 1, for the NPUs that have no booleans."""

import torch

from lowerdeck.backend import data_is, lowering
from lowerdeck.ir import Node, ops
from lowerdeck_ethosu.emitter import NpuEmitter
from lowerdeck_ethosu.lowerings.native import int32_or_int64
from lowerdeck_tosa.api import TYPES, Tensor

booleans = data_is(torch.bool)

_NOTE = "Computed by arithmetic on 0 and 1."


def _bind_result(out: NpuEmitter, node: Node, result: Tensor) -> None:
    out.bind(node.output, out.converted(result, TYPES[node.output.dtype]))


def _exceeds(out: NpuEmitter, high: Tensor, low: Tensor) -> Tensor:
    """Return 1 where `high` is above `low`, and 0 where they are equal.

    `high` must not be below `low`. The two are not simply subtracted, since that could overflow.
    """
    below_most = out.elementwise("MINIMUM", low, 2**31 - 2)
    next_up = out.elementwise("ADD", below_most, 1)
    return out.elementwise("SUB", out.elementwise("MINIMUM", high, next_up), low)


@lowering(ops.less, ops.less_equal, ops.equal, ops.not_equal, rules=[int32_or_int64], note=_NOTE)
def compare(out: NpuEmitter, node: Node) -> None:
    left, right = map(out.tensor, node.inputs)
    if node.op in (ops.less, ops.less_equal):
        low = left if node.op is ops.less else right
    else:
        low = out.elementwise("MINIMUM", left, right)
    differs = _exceeds(out, out.elementwise("MAXIMUM", left, right), low)
    is_negated = node.op in (ops.less_equal, ops.equal)
    _bind_result(out, node, out.elementwise("SUB", 1, differs) if is_negated else differs)


@lowering(ops.logical_and, ops.logical_or, rules=[booleans], note=_NOTE)
def logical_and_or(out: NpuEmitter, node: Node) -> None:
    name = "MINIMUM" if node.op is ops.logical_and else "MAXIMUM"
    _bind_result(out, node, out.elementwise(name, *map(out.as_int32, node.inputs)))


@lowering(ops.logical_not, rules=[booleans], note=_NOTE)
def logical_not(out: NpuEmitter, node: Node) -> None:
    _bind_result(out, node, out.elementwise("SUB", 1, out.as_int32(node.inputs[0])))


@lowering(ops.where, note=_NOTE)
def where(out: NpuEmitter, node: Node) -> None:
    _bind_result(out, node, out.arithmetic_select(*map(out.as_int32, node.inputs)))
