"""Applies a pool or a narrowing layer to each part of a concatenation, to copy less.

XNNPACK copies every part of a concatenation. Branching CNNs, such as SqueezeNet and Inception, join
wide tensors by channels only to pool them or to reduce them to a few channels.
"""

import functools
import math

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite
from lowerdeck_xnnpack.speed.cost import Processor
from lowerdeck_xnnpack.speed.processors import processor_of

_CHANNEL_STEP = 16
"""Parts of other widths would leave some of each vector empty."""
_POOL_NODES = 4
"""The nodes of a max pool, with those that keep its NaN."""


def distribute(graph: Graph, compilation: Compilation) -> None:
    """Choose, for each concatenation with one such reader, whether the reader takes its parts."""
    processor = processor_of(compilation)
    asked: set[Node] = set()

    @rewrite(ops.max_pool, ops.conv)
    def reader_of_parts(b: Builder, node: Node) -> Replacement:
        concat = node.inputs[0].made_by(ops.concat)
        if not concat or node in asked or not _can_distribute(node, concat):
            return None
        asked.add(node)
        costs = {
            "joined": _time_to_join(concat.output, len(concat.inputs), processor),
            "by-parts": _time_by_parts(node, len(concat.inputs), processor),
        }
        if compilation.choices.choose("concat", [concat, node], costs) == "joined":
            return None
        if node.op is ops.max_pool:
            return b.concat(*(b.like(node, part) for part in concat.inputs), axis=3)
        return _sum_of_convolutions(b, node, concat)

    if any(node.op is ops.concat for node in graph):
        apply_rewrites(graph, [reader_of_parts])


def _can_distribute(reader: Node, concat: Node) -> bool:
    values = (*concat.inputs, *reader.inputs, reader.output)
    if not all(x.dtype == torch.float32 and x.type.is_static for x in values):
        return False
    if concat.output.rank != 4 or concat.attrs.axis != 3 or concat.output.only_user is not reader:
        return False
    if any(part.type.max_shape[3] % _CHANNEL_STEP or 0 in part.shape for part in concat.inputs):
        return False
    if reader.op is ops.max_pool:
        return True
    weight = reader.inputs[1]
    is_pointwise = reader.attrs.groups == 1 and weight.shape[1:3] == (1, 1)
    return is_pointwise and weight.is_constant and weight.only_user is reader


def _time_to_join(joined: Value, parts: int, processor: Processor) -> float:
    pixels = math.prod(joined.type.max_shape[:3])
    return processor.time_of_copies(joined.type.max_elements, pixels * parts)


def _time_by_parts(reader: Node, parts: int, processor: Processor) -> float:
    """Estimate what it adds to a reader to run on each part, and to combine the results."""
    if reader.op is ops.max_pool:
        pools = processor.time_of(moved=reader.output.type.max_elements, nodes=_POOL_NODES * parts)
        return _time_to_join(reader.output, parts, processor) + pools
    # Each further part writes a result and adds it. A clamp then no longer fuses into a layer.
    passes = 4 * (parts - 1) + 2
    return processor.time_of(moved=passes * reader.output.type.max_elements, nodes=2 * parts - 1)


def _sum_of_convolutions(b: Builder, conv: Node, concat: Node) -> Value:
    _, weight, bias = conv.inputs
    assert weight.data is not None
    filters = weight.data.split([part.type.max_shape[3] for part in concat.inputs], 3)
    terms = (
        b.like(conv, part, b.constant(each), b.zero_bias(weight) if index else bias)
        for index, (part, each) in enumerate(zip(concat.inputs, filters, strict=True))
    )
    return functools.reduce(b.add, terms)
