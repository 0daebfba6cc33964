"""Derives bounds on integers from their use as indices.

A call succeeds only if every index is in range, so the values that an index is computed from by an
offset or a stride are bounded too. A clamp to just outside those bounds does not change which calls
succeed, or their results. It lets the range analysis prove that the indices fit in int32.
"""

import math
from collections.abc import Callable, Iterator

import torch

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import fits, forget_ranges, uniform, value_range

SMALL = 1 << 28
"""Integers below this magnitude are "small": index arithmetic on them cannot overflow int32."""

Range = tuple[float, float]
_Requirements = Iterator[tuple[Value, Range]]

_ALONG_AN_AXIS = ("gather", "scatter", "scatter_add", "scatter_reduce")
_KEEP_EVERY_ELEMENT = (ops.reshape, ops.transpose, ops.broadcast, ops.concat, ops.pad)


def is_small(bounds: Range) -> bool:
    return bounds[0] > -SMALL and bounds[1] < SMALL


def clamp_indices(graph: Graph) -> None:
    """Clamp each integer that must be small to give a valid index, but is not proved to be."""
    required: dict[Value, Range] = {}
    for node in reversed(list(graph)):
        if not all(x.type.is_static and x.type.max_elements for x in node.outputs):
            continue
        for x, (low, high) in (*_indices(node), *_implied(node, required.get(node.output))):
            known = required.get(x, (low, high))
            required[x] = max(low, known[0]), min(high, known[1])
    if not required:
        return
    forget_ranges(graph)
    # The walk is in running order, so what is computed from a clamped value needs no second clamp.
    for node in graph:
        for x in node.inputs:
            low, high = required.pop(x, (-math.inf, math.inf))
            needs_clamp = is_small((low - 1, high + 1)) and not is_small(value_range(x))
            if needs_clamp and low <= high and not x.is_constant:
                users = list(x.users)
                clamped = Builder.at(graph, node).clamp(x, low - 1, high + 1)
                graph.replace_uses(x, clamped, users)


def drop_index_clamps(graph: Graph, has_int64: Callable[[Node], bool]) -> None:
    """Remove the clamps from the indices of lookups that can read the unclamped ones.

    A lookup fails on the same indices either way. `has_int64` says whether it runs on a processor
    that can read int64 inputs.
    """
    for node in graph:
        for indices, (low, high) in _indices(node):
            clamp = _before_reshapes(indices).made_by(ops.clamp)
            if not clamp or None in (clamp.attrs.low, clamp.attrs.high):
                continue
            (x,) = clamp.inputs
            can_read = fits(x, torch.int32) or (has_int64(node) and is_graph_input(x))
            is_data_too = node.inputs.count(indices) > 1
            if can_read and not is_data_too and clamp.attrs.low < low and high < clamp.attrs.high:
                unclamped = Builder.at(graph, node).reshape(x, indices.shape)
                graph.replace_uses(indices, unclamped, [node])
    graph.erase_unused()


def is_graph_input(x: Value) -> bool:
    """Return whether a value is an input or a state of the graph, or a reshape of one."""
    return not _before_reshapes(x).producer and not x.is_constant


def _before_reshapes(x: Value) -> Value:
    while reshape := x.made_by(ops.reshape):
        x = reshape.inputs[0]
    return x


def _indices(node: Node) -> _Requirements:
    """Yield each operand that a node uses as indices, with the range of valid indices."""
    if node.op in (ops.take, ops.put):
        yield node.inputs[1], (0, node.inputs[0].type.max_shape[node.attrs.axis] - 1)
    if node.op is not ops.aten:
        return
    name = node.attrs.overload.name().removeprefix("aten::").partition(".")[0]
    arguments = ops.fill_operands(node.attrs.arguments, node.inputs)
    if name in _ALONG_AN_AXIS and isinstance(arguments["dim"], int):
        sizes = arguments["self"].type.max_shape or (1,)
        yield arguments["index"], (0, sizes[arguments["dim"]] - 1)
    if name == "index_put":
        sizes = arguments["self"].type.max_shape
        listed = [(x, size) for x, size in zip(arguments["indices"], sizes, strict=False) if x]
        if all(x.dtype == torch.int64 for x, _ in listed):
            yield from ((x, (-size, size - 1)) for x, size in listed)


def _implied(node: Node, required: Range | None) -> _Requirements:
    """Yield the range that each operand must be in, for a node's result to be in `required`."""
    if not required or not is_small(required):
        return
    low, high = required
    if node.op in _KEEP_EVERY_ELEMENT:
        yield from ((x, required) for x in node.inputs)
    elif node.op is ops.cast and node.inputs[0].dtype == torch.int32:
        yield node.inputs[0], required
    elif node.op is ops.mul and (stride := uniform(node.inputs[1])) and 0 < stride < SMALL:
        # A product of int32s can wrap back into range, as in a hash.
        if node.output.dtype == torch.int64:
            yield node.inputs[0], (-(-low // stride), high // stride)
    elif node.op is ops.floor_div and (divisor := uniform(node.inputs[1])) and divisor > 0:
        yield node.inputs[0], (low * divisor, (high + 1) * divisor - 1)
    elif node.op in (ops.add, ops.sub):
        left, right = node.inputs
        if is_small(offsets := value_range(right)):
            least, most = offsets if node.op is ops.add else (-offsets[1], -offsets[0])
            yield left, (low - most, high - least)
        if is_small(offsets := value_range(left)):
            least, most = low - offsets[1], high - offsets[0]
            yield right, (least, most) if node.op is ops.add else (-most, -least)
