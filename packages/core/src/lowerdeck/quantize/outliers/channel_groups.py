"""Finds the values whose channels can be rescaled by changing only the constants around them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from lowerdeck.ir import Graph, Node, Precision, Value, ops
from lowerdeck.quantize.selection import is_float32, is_layer

_NORMS = (ops.layer_norm, ops.rms_norm)
_POOLS = (ops.max_pool, ops.avg_pool, ops.resize_bilinear)
_REDUCTIONS = (ops.sum, ops.mean, ops.amax, ops.amin)
_SAME_UNITS = (ops.add, ops.sub, ops.maximum, ops.minimum)


@dataclass
class ChannelGroup:
    """Values that share their last axis, and so must have its channels rescaled together.

    Dividing the `divided` constants by a positive factor for each channel divides every value by
    it. Multiplying the weights of the `readers` by the same factors restores the model's results.
    """

    values: list[Value] = field(default_factory=list)
    divided: list[tuple[Node, int]] = field(default_factory=list)
    """Each constant that sets the values' scale, as a node and the position of its operand."""
    readers: list[Node] = field(default_factory=list)
    """The layers whose input is one of the values."""

    def constants(self) -> Iterator[tuple[Node, Value]]:
        """Yield each constant that rescaling changes, with the node that reads it."""
        yield from ((node, node.inputs[position]) for node, position in self.divided)
        yield from ((layer, layer.inputs[1]) for layer in self.readers)

    def divide(self, graph: Graph, factors: torch.Tensor) -> None:
        """Divide the values' channels by `factors`. The caller must scale the readers' weights."""
        for node, position in self.divided:
            constant = node.inputs[position]
            is_weight = is_layer(node) and position == 1
            shape = (-1, *[1] * (constant.rank - 1)) if is_weight else (-1,)
            _scale_constant(graph, node, constant, 1 / factors.reshape(shape))

    def rescale(self, graph: Graph, factors: torch.Tensor) -> None:
        """Divide the values' channels by `factors`, and keep the results of the graph."""
        self.divide(graph, factors)
        for layer in self.readers:
            weight = layer.inputs[1]
            groups, count = group_count(layer), weight.type.max_shape[0]
            by_output = factors.reshape(groups, -1).repeat_interleave(count // groups, 0)
            _scale_constant(
                graph, layer, weight, by_output.reshape(count, *[1] * (weight.rank - 2), -1)
            )


def group_count(layer: Node) -> int:
    """Return the number of groups into which a layer divides its channels."""
    return 1 if layer.op is ops.linear else int(layer.attrs.groups)


def find_group(start: Value, may_change: Callable[[Node, Value], bool]) -> ChannelGroup | None:
    """Return the group of a value, or None if some operator or constant fixes its scale."""
    group, visited = ChannelGroup([start]), set()
    # The list grows during the walk.
    for value in group.values:
        if not value.producer or not is_float32(value) or value.shape[-1:] != start.shape[-1:]:
            return None
        writers = [value.producer]
        for user in value.users:
            if is_layer(user):
                group.readers.append(user)
            elif _scales_only_result(user, value):
                writers.append(user)
            else:
                return None
        for node in (node for node in writers if node not in visited):
            visited.add(node)
            if not (positions := _operands_that_set_scale(node)):
                return None
            group.divided += [(node, i) for i in positions if node.inputs[i].is_constant]
            linked = dict.fromkeys([node.output, *(node.inputs[i] for i in positions)])
            group.values += [x for x in linked if not x.is_constant and x not in group.values]
    is_free = all(
        node.inputs.count(constant) == 1
        and Precision.FLOAT32 not in node.precision
        and may_change(node, constant)
        for node, constant in group.constants()
    )
    return group if is_free else None


def _scales_only_result(user: Node, value: Value) -> bool:
    """Return whether scaling a value's channels scales those of its user's result likewise."""
    read_at = [position for position, x in enumerate(user.inputs) if x is value]
    return set(read_at) <= set(_operands_that_set_scale(user))


def _operands_that_set_scale(node: Node) -> list[int]:
    """Return the positions of the operands that, scaled by channel, scale the result likewise."""
    if is_layer(node) or node.op in _NORMS:
        parameters = list(range(1, len(node.inputs)))
        return parameters if all(node.inputs[i].is_constant for i in parameters) else []
    if node.op in _SAME_UNITS:
        return [0, 1] if all(x.shape[-1:] == node.output.shape[-1:] for x in node.inputs) else []
    if node.op is ops.mul:
        return _scalable_factor(node)
    return [0] if _commutes_with_scale(node) else []


def _scalable_factor(product: Node) -> list[int]:
    """Choose the operand of a product that takes the scale: a norm's gain, or a gated layer."""
    channels = product.output.shape[-1:]
    operands = [(i, x) for i, x in enumerate(product.inputs) if x.shape[-1:] == channels]
    if len(operands) == 1:
        return [operands[0][0]]
    constants = [i for i, x in operands if x.is_constant]
    layers = [i for i, x in operands if x.only_user and x.producer and is_layer(x.producer)]
    return [] if product.inputs[0] is product.inputs[1] else (constants or layers)[:1]


def _commutes_with_scale(node: Node) -> bool:
    """Return whether `f(s * x) = s * f(x)`, for positive factors `s` along the last axis."""
    if node.op is ops.clamp:
        return not node.attrs.low and not node.attrs.high
    if node.op in (ops.leaky_relu, ops.prelu, ops.abs, ops.neg, *_POOLS):
        return True
    if node.op is ops.transpose:
        return bool(node.attrs.order[-1] == node.output.rank - 1)
    if node.op is ops.pad:
        return bool(node.attrs.value == 0 and node.attrs.padding[-1] == (0, 0))
    # These keep the channels apart if they keep their number, which `find_group` checks.
    return node.op in (ops.reshape, ops.slice, *_REDUCTIONS)


def _scale_constant(graph: Graph, node: Node, constant: Value, factors: torch.Tensor) -> None:
    """Give a node a scaled copy of a constant, whose own data may be the user's parameter."""
    assert constant.data is not None
    graph.replace_uses(constant, Value.constant(constant.data * factors, constant.name), [node])
