"""Keeps infinity and NaN where the runtimes' kernels would lose them.

Kernels that select or compare drop NaN, a maximum starts from the least finite number, and Micro's
arithmetic turns infinity into the largest one. How a layer treats such values is a documented limit
of every target. So a node is guarded only if no layer lies between it and their source, nor between
it and a result or a test for them.
"""

import functools
import math

import torch

from lowerdeck.backend import Compilation, legalize
from lowerdeck.ir import Builder, Graph, Node, Precision, Trait, Value, ops
from lowerdeck.passes import largest_magnitude, may_hold_nan, may_receive_infinity, uniform

_LARGEST = torch.finfo(torch.float32).max
_BARRIERS = (ops.linear, ops.conv, ops.conv_transpose, ops.quantize)
_COMPARISONS = (ops.equal, ops.not_equal, ops.less, ops.less_equal)
_EXTREMES = (ops.amax, ops.amin, ops.max_pool)
_POSITIONS = (ops.argmax, ops.argmin)
_POOLS = (ops.max_pool, ops.avg_pool)
_LOSE_NAN = (ops.maximum, ops.minimum, ops.clamp, ops.avg_pool, *_EXTREMES, *_POSITIONS)
_SATURATE = (ops.add, ops.sub, ops.mul, ops.div, ops.avg_pool)


def keep_special_values(compilation: Compilation, arithmetic_saturates: bool) -> None:
    """Guard the nodes that would lose NaN or infinity, and legalize the guards."""
    guarded = {*_LOSE_NAN, *(_SATURATE if arithmetic_saturates else ())}
    nodes = [
        (graph, node)
        for graph in compilation.module.graphs
        for node in _visible_nodes(graph)
        if node.op in guarded and node.inputs[0].dtype == torch.float32 and _may_be_special(node)
    ]
    for graph, node in nodes:
        users, b = list(node.output.users), Builder.at(graph, node, before=node.next)
        result = node.output
        if largest_magnitude(result) > _LARGEST:
            if node.op in _EXTREMES:
                result = _with_infinite_extremes(b, node)
            elif node.op in _SATURATE and arithmetic_saturates:
                result = _unsaturated(b, node)
        if node.op in _LOSE_NAN and (operands := list(filter(may_hold_nan, node.inputs))):
            result = _with_nan(b, node, result, operands)
        graph.replace_uses(node.output, result, users)
    if nodes:
        legalize(compilation)


def _may_be_special(node: Node) -> bool:
    values = node.outputs if node.op is ops.div else node.inputs
    return any(may_receive_infinity(x, layers=1) for x in values)


def _visible_nodes(graph: Graph) -> list[Node]:
    """Return the nodes whose infinities or NaN reach a result or a test through no layer."""
    visible = {graph.end}
    for node in reversed(list(graph)):
        is_read = any(not visible.isdisjoint(y.users) for y in node.outputs)
        is_layer = node.op in _BARRIERS or node.precision & (Precision.SEQUENCE | Precision.GATED)
        if (is_read and not is_layer) or Trait.EFFECT in node.op.traits or _is_test(node):
            visible.add(node)
    return [node for node in graph if node in visible]


def _is_test(node: Node) -> bool:
    """Return whether a node tests for infinity, or for NaN by comparing a value with itself."""
    if node.op is ops.amax:
        # Attention finds the rows that are all masked by their maximum.
        return Precision.INTERMEDIATE in node.precision
    if node.op not in _COMPARISONS:
        return False
    return node.inputs[0] is node.inputs[1] or any(math.isinf(uniform(x) or 0) for x in node.inputs)


def _unsaturated(b: Builder, node: Node) -> Value:
    """Return arithmetic's result with infinity for the largest number, unless that was passed on.

    Masks are often filled with the least finite number, which must stay finite.
    """
    is_saturated = b.equal(b.abs(node.output), _LARGEST)
    if node.op is not ops.avg_pool:
        peak = functools.reduce(b.maximum, map(b.abs, dict.fromkeys(node.inputs)))
        is_saturated = b.logical_and(is_saturated, b.not_equal(peak, _LARGEST))
    infinity = b.where(b.less(node.output, 0.0), -math.inf, b.tensor(math.inf, torch.float32))
    return b.where(is_saturated, infinity, node.output)


def _with_infinite_extremes(b: Builder, node: Node) -> Value:
    """Return a maximum or a minimum that is infinite where PyTorch's is."""
    (x,), best = node.inputs, -math.inf if node.op is ops.amin else math.inf
    result = b.where(_reads_any(b, node, b.not_equal(x, -best)), node.output, -best)
    if node.op is ops.max_pool:
        result = b.where(_reads_any(b, node, b.equal(x, best)), best, result)
    return result


def _with_nan(b: Builder, node: Node, result: Value, operands: list[Value]) -> Value:
    """Return a selection's result with NaN wherever it has read one, as in PyTorch."""
    is_nan = functools.reduce(b.logical_or, (b.not_equal(x, x) for x in operands))
    if Trait.ELEMENTWISE in node.op.traits:
        return b.where(is_nan, math.nan, result)
    (x,), has_nan = operands, _reads_any(b, node, is_nan)
    if node.op is ops.avg_pool:
        # A sum of infinities of both signs is NaN too.
        signs = (_reads_any(b, node, b.equal(x, each)) for each in (math.inf, -math.inf))
        has_nan = b.logical_or(has_nan, b.logical_and(*signs))
    if node.op not in _POSITIONS:
        return b.where(has_nan, math.nan, result)
    # The position of the first NaN counts as that of the maximum, and of the minimum too.
    marks = b.cast(is_nan, torch.float32)
    return b.like(node, b.where(has_nan, marks if node.op is ops.argmax else b.neg(marks), x))


def _reads_any(b: Builder, node: Node, condition: Value) -> Value:
    """Return, for each result of a pool or a reduction, whether it reads a marked element."""
    if node.op in _POOLS:
        return b.less(0.0, b.like(node, b.cast(condition, torch.float32)))
    return b.amax(condition, axes=node.attrs.axes)
