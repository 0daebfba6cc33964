"""Makes attention read a key-value cache only up to the last key that the mask leaves visible.

XNNPACK repacks the keys and the values on every call, which takes most of attention's time. The
start of one head's cache is contiguous, so a delegate with a dynamic length can be given just that.
"""

import math
from collections.abc import Hashable, Sequence

import torch

from lowerdeck.backend import lowering
from lowerdeck.ir import (
    Builder,
    Dim,
    Graph,
    Module,
    Node,
    TensorType,
    Value,
    dims,
    operator,
    ops,
    run_graph,
    with_size,
)
from lowerdeck.pte import BodyEmitter
from lowerdeck_xnnpack.speed.kv_cache_bias import FilledBias, filled_bias, filled_size
from lowerdeck_xnnpack.speed.kv_cache_guard import CacheGuard
from lowerdeck_xnnpack.speed.masked_attention import MaskedAttention, find_masked_attention

_LEAST_ELEMENTS = 1 << 15
"""The least size of one head's keys. Below it, the extra calls cost more than they save."""
_MOST_HEADS = 64
"""Each head takes three of a delegate's inputs and outputs, whose number is limited."""


def _result_types(*operands: TensorType, body: Graph) -> Sequence[TensorType]:
    return [result.type for result in body.outputs]


def _steps(node: Node) -> int:
    heads, positions, _ = node.inputs[-1].type.max_shape
    return 2 * heads * positions


@operator(_result_types, steps_per_element=_steps)
def attend_to_filled(
    count: torch.Tensor,
    query: torch.Tensor,
    bias: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    body: Graph,
) -> Sequence[torch.Tensor]:
    """Attention over the first `count` positions of a cache, with a result for each key head.

    `bias` is the result of a `packed_bias`. `body` takes the query, that bias, and then that many
    positions of each head's keys and values.
    """
    shape = (*bias.shape[:2], int(count))
    dense = bias.flatten()[: math.prod(shape)].view(shape)
    parts = (part for whole in (keys, values) for part in whole[:, : int(count)].split(1))
    return run_graph(body, [query, dense, *parts])


@lowering(attend_to_filled)
def call_on_short_views(emitter: BodyEmitter, node: Node) -> None:
    out, (count, query, bias, *caches) = emitter.tensors, node.inputs
    assert node.body
    _, dense, *parts = (x.type for x in node.body.inputs)
    heads = [(cache, head) for cache in caches for head in range(cache.type.max_shape[0])]
    views = [out.prefix_view(bias, dense, 0, count, axis=2)]
    views += [
        out.prefix_view(cache, part, head * part.max_bytes, count)
        for (cache, head), part in zip(heads, parts, strict=True)
    ]
    emitter.call_body([out.slot(query), *views, *map(out.result, node.outputs)])


def shorten_reads(graph: Graph, module: Module, assumes_finite: bool) -> None:
    """Rewrite each attention of the graph that reads a large cache."""
    guard = None if assumes_finite else CacheGuard(module)
    biases: dict[Hashable, FilledBias] = {}

    def up_to_last_visible_key(b: Builder, node: Node) -> Value | None:
        attention = find_masked_attention(b, node)
        if not attention or not _reads_large_cache(attention, node.output):
            return None
        caches = attention.keys, attention.values
        if guard and not all(guard.can_guard(graph, cache) for cache in caches):
            return None
        b.inherit(node, as_part=True)
        written = dict.fromkeys(x for cache in caches if guard for x in guard.watch(graph, cache))
        key = (
            attention.mask,
            attention.is_operator,
            attention.query.shape,
            attention.group,
            *written,
        )
        if key not in biases:
            positions = attention.keys.type.max_shape[-2]
            least = guard.positions_to_read(b, written, positions) if guard else []
            biases[key] = filled_bias(b, attention, least)
        return _attend(b, attention, biases[key], node.output.shape)

    # The nodes are visited in order, so that a shared bias is built before all of its readers.
    for node in list(graph):
        if node.op in (ops.attention, ops.matmul) and not node.is_erased:
            b = Builder.at(graph, node)
            if result := up_to_last_visible_key(b, node):
                graph.replace_uses(node.output, result)
            for each in (node, *b.created):
                graph.erase_if_unused(each)
    if biases and guard:
        guard.record_writes()


def _attend(
    b: Builder, attention: MaskedAttention, bias: FilledBias, shape: Sequence[Dim]
) -> Value:
    heads, (rows, depth) = attention.keys.shape[-3], attention.query.shape[-2:]
    # The queries of all heads that share a key head become the rows of one product.
    operands = [
        b.reshape(attention.scaled_query(b), (heads, attention.group * rows, depth)),
        bias.packed,
        *(b.reshape(cache, cache.shape[-3:]) for cache in (attention.keys, attention.values)),
    ]
    body = _body(b, attention, *(operand.type for operand in operands))
    results = b.emit(attend_to_filled, [bias.count, *operands], body=body)
    result = b.reshape(b.concat(*results, axis=0), shape)
    return b.mul(result, bias.sees_a_key) if bias.sees_a_key else result


def _reads_large_cache(attention: MaskedAttention, result: Value) -> bool:
    query, keys, values, mask = attention.query, attention.keys, attention.values, attention.mask
    if any(x.dtype != torch.float32 for x in (query, result)) or mask.is_constant:
        return False
    if not all(x.made_by(ops.put) and x.type.is_static for x in (keys, values)):
        return False
    heads, positions, depth = keys.type.max_shape[-3:]
    rows = query.shape[-2]
    is_one_sequence = all(size == 1 for size in result.shape[:-3])
    is_plain = values.shape[-3] == heads and isinstance(query.shape[-3], int)
    has_usable_sizes = mask.shape[-1] == positions and (
        isinstance(rows, int) or dims.as_linear(rows)
    )
    is_worthwhile = positions * depth >= _LEAST_ELEMENTS and heads <= _MOST_HEADS
    return bool(is_one_sequence and is_plain and has_usable_sizes and is_worthwhile)


def _body(
    outer: Builder,
    attention: MaskedAttention,
    query: TensorType,
    bias: TensorType,
    *caches: TensorType,
) -> Graph:
    """Build attention on the queries and the bias, and on each head of the keys and the values."""
    filled = filled_size(bias.max_shape[2])

    def heads_of(cache: TensorType) -> list[Value]:
        part = cache.with_shape((1, filled, cache.shape[2]))
        return [Value(part) for _ in range(cache.max_shape[0])]

    queries, biases = Value(query), Value(bias.with_shape(with_size(bias.shape, 2, filled)))
    keys, values = map(heads_of, caches)
    body = Graph([queries, biases, *keys, *values])
    b = Builder(body, origin=outer.origin)
    results = []
    for head, (key, value) in enumerate(zip(keys, values, strict=True)):
        scores = b.matmul(b.narrow(queries, 0, head, 1), key, transpose_b=True)
        addend = b.narrow(biases, 0, head % bias.max_shape[0], 1)
        weights = b.softmax(b.add(attention.finish_scores(b, scores), addend))
        results.append(b.matmul(weights, value))
    body.set_results(results)
    return body
