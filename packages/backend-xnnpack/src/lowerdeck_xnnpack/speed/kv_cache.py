"""Makes attention read a key-value cache only up to the last key that the mask leaves visible.

XNNPACK repacks the keys and the values on every call, which takes most of attention's time. The
start of one head's cache is contiguous, so a delegate with a dynamic length can be given just that.
"""

import itertools
from collections.abc import Sequence

import torch

from lowerdeck.backend import lowering
from lowerdeck.ir import (
    Builder,
    Dim,
    Graph,
    Module,
    Node,
    Symbol,
    TensorType,
    Value,
    dims,
    operator,
    ops,
    run_graph,
)
from lowerdeck.passes import Replacement, apply_rewrites, may_hold_nan, rewrite
from lowerdeck.pte import BodyEmitter
from lowerdeck_xnnpack.operators import fill_or_negate, nan_indicator
from lowerdeck_xnnpack.speed.kv_cache_guard import CacheGuard
from lowerdeck_xnnpack.speed.masked_attention import MaskedAttention, find_masked_attention

_LEAST_ELEMENTS = 1 << 15
"""The least size of one head's keys. Below it, the extra calls cost more than they save."""
_MOST_HEADS = 64
"""Each head takes up to four of a delegate's inputs and outputs, whose number is limited."""
_MASKED_BIAS_GAP = 1e30
"""A key whose bias is twice this far below its row's maximum has a weight of exactly zero."""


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

    `body` takes the query, then that many positions of the bias and of each head's keys and values.
    """
    parts = (part for whole in (bias, keys, values) for part in whole[:, : int(count)].split(1))
    return run_graph(body, [query, *parts])


@lowering(attend_to_filled)
def call_on_short_views(emitter: BodyEmitter, node: Node) -> None:
    out, (count, query, *wholes) = emitter.tensors, node.inputs
    assert node.body
    heads = [(whole, head) for whole in wholes for head in range(whole.type.max_shape[0])]
    views = [
        out.prefix_view(whole, part.type, head * part.type.max_bytes, count)
        for (whole, head), part in zip(heads, node.body.inputs[1:], strict=True)
    ]
    emitter.call_body([out.slot(query), *views, *map(out.result, node.outputs)])


def shorten_reads(graph: Graph, module: Module, assumes_finite: bool) -> None:
    """Rewrite each attention of the graph that reads a large cache."""
    guard = None if assumes_finite else CacheGuard(module)

    @rewrite(ops.attention, ops.matmul)
    def up_to_last_visible_key(b: Builder, node: Node) -> Replacement:
        attention = find_masked_attention(b, node)
        if not attention or not _reads_large_cache(attention, node.output):
            return None
        caches = attention.keys, attention.values
        if guard and not all(guard.can_guard(b.graph, cache) for cache in caches):
            return None
        b.inherit(node, as_part=True)
        return _attend(b, attention, guard, node.output.shape)

    if apply_rewrites(graph, [up_to_last_visible_key]) and guard:
        guard.record_writes()


def _attend(
    b: Builder, attention: MaskedAttention, guard: CacheGuard | None, shape: Sequence[Dim]
) -> Value:
    caches = attention.keys, attention.values
    heads, query_heads = (x.type.max_shape[-3] for x in (attention.keys, attention.query))
    rows, depth = attention.query.shape[-2:]
    bias, sees_a_key = attention.bias(b)
    bias = b.reshape(bias, bias.shape[-3:])
    # The queries of all heads that share a key head become the rows of one product.
    stacked = query_heads // heads * rows
    operands = [
        b.reshape(attention.scaled_query(b), (heads, stacked, depth)),
        b.transpose(_stacked_bias(b, bias, heads, query_heads, rows), (0, 2, 1)),
        *(b.reshape(cache, cache.shape[-3:]) for cache in caches),
    ]
    body = _body(b, attention, *(operand.type for operand in operands))
    counts = [_visible_count(b, bias)]
    if guard:
        counts += [count for cache in caches for count in guard.positions_to_read(b, cache)]
    count = b.amax(b.concat(*map(b.flatten, counts), axis=0), axes=[0])
    results = b.emit(attend_to_filled, [count, *operands], body=body)
    result = b.reshape(b.concat(*results, axis=0), shape)
    return b.mul(result, sees_a_key) if sees_a_key else result


def _stacked_bias(b: Builder, bias: Value, heads: int, query_heads: int, rows: Dim) -> Value:
    """Lay a bias out as the stacked queries are: for each key head, or once for all of them."""
    own_heads, own_rows, positions = bias.shape
    if own_heads == own_rows == 1:
        return bias
    if own_heads == 1:
        return b.concat(*[bias] * (query_heads // heads), axis=1)
    whole = b.broadcast(bias, (query_heads, rows, positions))
    return b.reshape(whole, (heads, query_heads // heads * rows, positions))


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


def _visible_count(b: Builder, bias: Value) -> Value:
    """Compute the index after the last key that any query gives weight to."""
    _, rows, positions = bias.type.max_shape
    below_peak = b.sub(bias, b.amax(bias, axes=[2]))
    counts = b.clamp(b.add(b.mul(below_peak, 1 / _MASKED_BIAS_GAP), 2.0), 0.0, 1.0)
    # Use twice the sum, so that rounding cannot leave a visible key below 1.
    is_visible = b.clamp(b.mul(b.mean(counts, axes=[1]), 2.0 * rows), high=1.0)
    ordinals = b.constant(torch.arange(1.0, positions + 1))
    if may_hold_nan(is_visible):
        # A NaN in the mask counts as a visible key, so that it reaches the result.
        is_nan = b.apply(nan_indicator, is_visible)
        is_visible = b.apply(fill_or_negate, b.sub(b.mul(is_nan, 2.0), 1.0), b.neg(is_visible))
    return b.clamp(b.amax(b.mul(is_visible, ordinals), axes=[2]), 1.0, float(positions))


def _body(
    outer: Builder, attention: MaskedAttention, query: TensorType, *wholes: TensorType
) -> Graph:
    """Build attention on the queries, and on each head of the bias, the keys and the values."""
    filled = dims.of(Symbol("filled", 1, wholes[-1].max_shape[1]))

    def cut(whole: TensorType) -> list[Value]:
        part = whole.with_shape((1, filled, whole.shape[2]))
        return [Value(part) for _ in range(whole.max_shape[0])]

    queries, (biases, keys, values) = Value(query), map(cut, wholes)
    body = Graph([queries, *biases, *keys, *values])
    b = Builder(body, origin=outer.origin)
    addends = itertools.cycle([b.transpose(bias, (0, 2, 1)) for bias in biases])
    results = []
    for head, (key, value) in enumerate(zip(keys, values, strict=True)):
        scores = b.matmul(b.narrow(queries, 0, head, 1), key, transpose_b=True)
        weights = b.softmax(b.add(attention.finish_scores(b, scores), next(addends)))
        results.append(b.matmul(weights, value))
    body.set_results(results)
    return body
