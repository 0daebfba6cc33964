"""Moves the linear steps of layer and RMS norms into the weights of the layers around them.

XNNPACK has no norm, so each step is a pass over the whole tensor. A norm's scale and shift can go
into the layers that read it, and the subtraction of its mean into the layers that feed it.
"""

from collections import Counter
from collections.abc import Callable, Iterable

import torch

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import is_plain_float32

_LEAST_ROWS = 16
"""A pass over fewer rows takes too little time to be worth rewriting the weights."""

_IsEditable = Callable[[Node], bool]


def fold_into_layers(graph: Graph) -> None:
    """Fold what can be folded of each float32 norm of a graph."""
    norms = [node for node in graph if _is_float_norm(node)]
    if not any(map(_has_many_rows, norms)):
        return
    owners = Counter(x.data.data_ptr() for x in graph.constants() if x.data is not None)
    tied = {address for address, count in owners.items() if count > 1}

    def is_editable(layer: Node) -> bool:
        """Return whether a node is a dense float layer whose weights no other node reads."""
        is_dense = layer.op is ops.linear or (layer.op is ops.conv and layer.attrs.groups == 1)
        if not is_dense or any(x.quant for x in (*layer.inputs, layer.output)):
            return False
        _, weight, bias = layer.inputs
        is_own = weight.data is not None and weight.data.data_ptr() not in tied
        return is_own and weight.only_user is layer and bias.is_constant

    for norm in filter(_has_many_rows, norms):
        _fold_scale_and_shift(graph, norm, is_editable)
    _center_streams(graph, [norm for norm in norms if norm.op is ops.layer_norm], is_editable)


def _is_float_norm(node: Node) -> bool:
    is_norm = node.op in (ops.layer_norm, ops.rms_norm) and is_plain_float32(node)
    return is_norm and all(x.is_constant for x in node.inputs[1:])


def _has_many_rows(norm: Node) -> bool:
    return norm.output.type.max_elements >= _LEAST_ROWS * norm.output.type.max_shape[-1]


def _data(value: Value) -> torch.Tensor:
    assert value.data is not None
    return value.data


def _set_parameters(graph: Graph, node: Node, parameters: Iterable[torch.Tensor]) -> None:
    x, *old = node.inputs
    new = (Value.constant(data, each.name) for data, each in zip(parameters, old, strict=True))
    graph.set_operands(node, (x, *new))


def _moves_rows(node: Node) -> bool:
    """Return whether a node only moves or selects whole rows along the last axis."""
    if node.op not in (ops.reshape, ops.transpose, ops.slice) or not node.output.rank:
        return False
    keeps_axis = node.op is not ops.transpose or node.attrs.order[-1] == node.output.rank - 1
    return keeps_axis and node.inputs[0].shape[-1:] == node.output.shape[-1:]


def _fold_scale_and_shift(graph: Graph, norm: Node, is_editable: _IsEditable) -> None:
    """Fold a norm's parameters into its readers, if all are layers that pad nothing."""
    scale, *shift = map(_data, norm.inputs[1:])
    if (scale == 1).all() and not any(each.any() for each in shift):
        return
    layers, pending = [], [norm.output]
    while pending:
        for user in pending.pop().users:
            if _moves_rows(user):
                pending.append(user.output)
            elif is_editable(user) and not any(map(any, vars(user.attrs).get("padding", ()))):
                layers.append(user)
            else:
                return
    for layer in layers:
        weight, bias = map(_data, layer.inputs[1:])
        for each in shift:
            bias = bias + (weight @ each).reshape(len(weight), -1).sum(1)
        _set_parameters(graph, layer, (weight * scale, bias))
    _set_parameters(graph, norm, (torch.ones_like(scale), *map(torch.zeros_like, shift)))


def _center_streams(graph: Graph, norms: Iterable[Node], is_editable: _IsEditable) -> None:
    """Turn the layer norms of each residual stream into RMS norms, by centering its terms.

    A stream is a sum of terms that only layer norms read, as in a transformer with its norms before
    the layers. If each term has a mean of zero, so has every partial sum.
    """
    members = set(norms)
    for node in reversed(list(graph)):
        if _keeps_zero_means(node) and node.output.users.keys() <= members:
            members.add(node)
    for stream in _connected(graph, members):
        inside = set(stream)
        stream_norms = [node for node in stream if node.op is ops.layer_norm]
        readers: dict[Value, list[Node]] = {}
        for node in stream:
            for x in dict.fromkeys(_terms(node)):
                if x.producer not in inside or x.made_by(ops.layer_norm):
                    readers.setdefault(x, []).append(node)
        from_layers = {
            x
            for x in readers
            if x.producer and is_editable(x.producer) and len(x.users) == len(readers[x])
        }
        if sum(not x.is_constant and x not in from_layers for x in readers) >= len(stream_norms):
            continue
        for x, users in readers.items():
            if x.producer and x in from_layers:
                parameters = x.producer.inputs[1:]
                _set_parameters(graph, x.producer, (_centered(_data(p), 0) for p in parameters))
            elif x.data is not None:
                graph.replace_uses(x, Value.constant(_centered(x.data, -1), x.name), users)
            else:
                b = Builder.at(graph, stream_norms[0], before=users[0])
                graph.replace_uses(x, b.sub(x, b.mean(x, axes=[x.rank - 1])), users)
        for norm in stream_norms:
            b, (x, scale, shift) = Builder.at(graph, norm), norm.inputs
            graph.replace_uses(norm.output, b.add(b.rms_norm(x, scale, eps=norm.attrs.eps), shift))
            graph.erase(norm)


def _keeps_zero_means(node: Node) -> bool:
    """Return whether adding a number to a row of an operand only adds a number to rows of the
    result, and whether rows with a mean of zero give such rows.
    """
    if node.op in (ops.add, ops.sub, ops.concat):
        is_float = node.output.dtype == torch.float32 and node.output.rank > 0
        return is_float and all(x.shape[-1:] == node.output.shape[-1:] for x in node.inputs)
    return _moves_rows(node)


def _terms(node: Node) -> Iterable[Value]:
    return node.inputs[:1] if node.op is ops.layer_norm else node.inputs


def _connected(graph: Graph, members: set[Node]) -> list[list[Node]]:
    """Group the members of all streams by stream, each in running order. A norm ends a stream."""
    parents: dict[Node, Node] = {}

    def root(node: Node) -> Node:
        while parents[node] is not node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    ordered = [node for node in graph if node in members]
    for node in ordered:
        parents[node] = node
        for x in _terms(node):
            if x.producer in members and x.producer and x.producer.op is not ops.layer_norm:
                parents[root(x.producer)] = node
    streams: dict[Node, list[Node]] = {}
    for node in ordered:
        streams.setdefault(root(node), []).append(node)
    return list(streams.values())


def _centered(data: torch.Tensor, axis: int) -> torch.Tensor:
    return data - data.mean(axis, keepdim=True, dtype=torch.float64).float()
