"""Takes the gates of a recurrent step as views, between two calls of the delegate.

XNNPACK copies every slice, in a node that takes as long to set up as one that computes. In the
runtime's arena a contiguous slice is only an address, so a loop's step is cut in two at its gates.
"""

import math
from collections.abc import Mapping, Sequence

import torch

from lowerdeck.backend import Compilation, Region, lowering
from lowerdeck.ir import (
    Builder,
    Graph,
    Node,
    TensorType,
    Value,
    copy_nodes,
    operator,
    ops,
    run_graph,
)
from lowerdeck.pte import BodyEmitter

_NODES_PER_CALL, _NODES_PER_ARGUMENT = 1.5, 0.1
"""The fixed costs of a call of the delegate and of each of its arguments, in that of a node."""


def _result_types(*operands: TensorType, body: Graph, offsets: Sequence[int]) -> list[TensorType]:
    return [result.type for result in body.outputs]


@operator(_result_types)
def run_on_views(
    *operands: torch.Tensor, body: Graph, offsets: Sequence[int]
) -> Sequence[torch.Tensor]:
    """The results of `body`, each of whose inputs is an operand's elements from an offset on."""
    views = [
        x.flatten().narrow(0, offset, part.type.max_elements).view(part.type.max_shape)
        for x, offset, part in zip(operands, offsets, body.inputs, strict=True)
    ]
    return run_graph(body, views)


@lowering(run_on_views)
def call_on_views(emitter: BodyEmitter, node: Node) -> None:
    out, views = emitter.tensors, []
    assert node.body
    for x, offset, part in zip(node.inputs, node.attrs.offsets, node.body.inputs, strict=True):
        whole = out.slot(x)
        if offset and not whole.buffer:
            # A loop's initial value may be a constant, which has no views at offsets.
            whole = out.copy(whole, into=x.type)
        views.append(out.view(whole, part.type, offset=offset * x.dtype.itemsize))
    emitter.call_body([*views, *map(out.result, node.outputs)])


def cut_steps(graph: Graph, compilation: Compilation) -> None:
    """Choose whether to cut the step of each `scan` that would be one call of the delegate."""
    for loop in [node for node in graph if node.op is ops.scan]:
        step: Graph = loop.attrs.body
        if not all(compilation.lowerings.find(node) and not node.subgraphs for node in step):
            continue
        offsets, rest = _first_slices(step)
        if not rest.nodes or not all(map(_can_cross, (*rest.inputs, *rest.outputs))):
            continue
        arguments = len(rest.inputs) + len(rest.outputs)
        costs = {"copies": len(offsets), "views": _NODES_PER_CALL + _NODES_PER_ARGUMENT * arguments}
        if compilation.choices.choose("step", [loop], costs) == "views":
            _cut(step, offsets, rest)


def _first_slices(step: Graph) -> tuple[dict[Value, int], Region]:
    """Return the offsets of the contiguous slices that follow no other, and all that reads them."""
    offsets: dict[Value, int] = {}
    readers: dict[Node, None] = {}
    for node in step:
        if any(x in offsets or x.producer in readers for x in node.inputs):
            readers[node] = None
        elif node.op is ops.slice and (offset := _offset_if_contiguous(node)) is not None:
            offsets[node.output] = offset
    return offsets, Region.around(list(readers))


def _offset_if_contiguous(slice_: Node) -> int | None:
    """Return how many elements lie before a slice, or None unless its own lie together."""
    (x,), starts = slice_.inputs, slice_.attrs.starts
    is_static = _can_cross(x) and _can_cross(slice_.output)
    if not is_static or x.is_constant or not all(isinstance(start, int) for start in starts):
        return None
    shape, sizes = x.type.max_shape, slice_.output.type.max_shape
    strides = [math.prod(shape[axis + 1 :]) for axis in range(x.rank)]
    span = sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + 1
    if span != math.prod(sizes) or set(slice_.attrs.steps) != {1}:
        return None
    return int(sum(start * stride for start, stride in zip(starts, strides, strict=True)))


def _can_cross(value: Value) -> bool:
    """Return whether a value can pass between the two calls as a view of a fixed size."""
    type = value.type
    return type.dtype == torch.float32 and type.is_static and type.max_elements > 0


def _cut(step: Graph, offsets: Mapping[Value, int], rest: Region) -> None:
    """Move the nodes of `rest` into the body of a `run_on_views`, at the end of the step."""
    copies = {x: Value(x.type) for x in rest.inputs}
    body = Graph(copies.values())
    copy_nodes(rest.nodes, body, copies)
    body.set_results(copies[y] for y in rest.outputs)
    operands = [x.producer.inputs[0] if x.producer and x in offsets else x for x in rest.inputs]
    b = Builder.at(step, rest.nodes[0], before=step.end)
    starts = [offsets.get(x, 0) for x in rest.inputs]
    results = b.emit(run_on_views, operands, body=body, offsets=starts)
    for old, new in zip(rest.outputs, results, strict=True):
        step.replace_uses(old, new)
    for node in reversed(rest.nodes):
        step.erase_if_unused(node)
