"""Keeps infinity and NaN where the runtimes' kernels would lose them.

Kernels that select or compare drop NaN, and Micro's arithmetic turns infinity into the largest
finite number. How a layer treats such values is a documented limit of every target. So a node is
guarded only if no layer lies between it and their source, nor between it and some result.
"""

import functools
import math

import torch

from lowerdeck.backend import Compilation, legalize
from lowerdeck.ir import Builder, Graph, Node, Precision, Trait, Value, ops
from lowerdeck.passes import largest_magnitude, may_hold_nan, may_receive_infinity

_LARGEST = torch.finfo(torch.float32).max
_BARRIERS = (ops.linear, ops.conv, ops.conv_transpose, ops.quantize)
_SELECTIONS = (ops.maximum, ops.minimum, ops.clamp, ops.amax, ops.amin, ops.max_pool, ops.avg_pool)
_POSITIONS = (ops.argmax, ops.argmin)
_SATURATING = (ops.add, ops.sub, ops.mul, ops.div, ops.amax, ops.amin, ops.max_pool, ops.avg_pool)


def keep_special_values(compilation: Compilation, saturates: bool) -> None:
    """Guard the nodes that would lose NaN, and with `saturates`, those that would lose infinity."""
    guarded = [_guard_graph(graph, saturates) for graph in compilation.module.graphs]
    if any(guarded):
        legalize(compilation)


def _guard_graph(graph: Graph, saturates: bool) -> bool:
    changed = False
    for node in _visible_nodes(graph):
        loses_nan = node.op in (*_SELECTIONS, *_POSITIONS)
        loses_infinity = saturates and node.op in _SATURATING
        if not (loses_nan or loses_infinity) or node.inputs[0].dtype != torch.float32:
            continue
        special = [x for x in node.inputs if may_receive_infinity(x, layers=1)]
        if not special and not (node.op is ops.div and may_receive_infinity(node.output, layers=1)):
            continue
        users, b = list(node.output.users), Builder.at(graph, node, before=node.next)
        result = node.output
        if loses_infinity and largest_magnitude(result) > _LARGEST:
            result = _with_infinity(b, result)
        if loses_nan and (with_nan := list(filter(may_hold_nan, special))):
            result = _with_nan(b, node, result, with_nan)
        graph.replace_uses(node.output, result, users)
        changed |= result is not node.output
    graph.erase_unused()
    return changed


def _visible_nodes(graph: Graph) -> list[Node]:
    """Return the nodes whose results reach the graph's results or a check through no layer."""
    visible = {graph.end}
    for node in reversed(list(graph)):
        is_read = any(not visible.isdisjoint(y.users) for y in node.outputs)
        is_layer = node.op in _BARRIERS or node.precision & (Precision.SEQUENCE | Precision.GATED)
        if (is_read and not is_layer) or Trait.EFFECT in node.op.traits:
            visible.add(node)
    return [node for node in graph if node in visible]


def _with_infinity(b: Builder, saturated: Value) -> Value:
    above = b.where(b.equal(saturated, _LARGEST), math.inf, saturated)
    return b.where(b.equal(saturated, -_LARGEST), -math.inf, above)


def _with_nan(b: Builder, node: Node, result: Value, operands: list[Value]) -> Value:
    """Return a selection's result with NaN wherever it has read one, as in PyTorch."""
    is_nan = functools.reduce(b.logical_or, (b.not_equal(x, x) for x in operands))
    if Trait.ELEMENTWISE in node.op.traits:
        return b.where(is_nan, math.nan, result)
    has_nan = _reads_any(b, node, is_nan)
    if node.op is ops.avg_pool:
        # A sum of infinities of both signs is NaN too.
        signs = (_reads_any(b, node, b.equal(operands[0], each)) for each in (math.inf, -math.inf))
        has_nan = b.logical_or(has_nan, b.logical_and(*signs))
    if node.op not in _POSITIONS:
        return b.where(has_nan, math.nan, result)
    # The position of the first NaN counts as that of the maximum, and of the minimum too.
    marks = b.cast(is_nan, torch.float32)
    return b.like(
        node, b.where(has_nan, marks if node.op is ops.argmax else b.neg(marks), operands[0])
    )


def _reads_any(b: Builder, node: Node, condition: Value) -> Value:
    """Return, for each result of a pool or a reduction, whether it reads a marked element."""
    marks = b.cast(condition, torch.float32)
    is_pool = node.op in (ops.max_pool, ops.avg_pool)
    return b.less(0.0, b.like(node, marks) if is_pool else b.amax(marks, axes=node.attrs.axes))
