"""Makes attention read a key-value cache only up to the last key that the mask leaves visible.

XNNPACK repacks the keys and the values on every call, which takes most of attention's time. The
start of one head's cache is contiguous, so a delegate with a dynamic length can be given just that.
"""

from collections.abc import Sequence

import torch

from lowerdeck.backend import lowering
from lowerdeck.ir import (
    Builder,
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
from lowerdeck.passes import Replacement, apply_rewrites, mask_as_bias, may_hold_nan, rewrite
from lowerdeck.pte import BodyEmitter
from lowerdeck_xnnpack.operators import fill_or_negate, nan_indicator
from lowerdeck_xnnpack.speed.kv_cache_guard import CacheGuard

_LEAST_ELEMENTS = 1 << 15
"""The least size of one head's keys. Below it, the extra calls cost more than they save."""
_MOST_HEADS = 64
"""Each head takes three of a delegate's inputs and outputs, whose number is limited."""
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

    @rewrite(ops.attention)
    def up_to_last_visible_key(b: Builder, node: Node) -> Replacement:
        return _replace(b, node, guard) if _reads_large_cache(node) else None

    if apply_rewrites(graph, [up_to_last_visible_key]) and guard:
        guard.record_writes()


def _replace(b: Builder, node: Node, guard: CacheGuard | None) -> Replacement:
    query, keys, values, mask = node.inputs
    if guard and not all(guard.can_guard(b.graph, cache) for cache in (keys, values)):
        return None
    heads, (rows, depth) = keys.shape[-3], query.shape[-2:]
    b.inherit(node, as_part=True)
    bias, sees_a_key = mask_as_bias(b, mask, query.dtype)
    bias = b.reshape(bias, bias.shape[-3:])
    # With one query, the heads that share a key head become the rows of one product.
    grouped = (heads, query.shape[-3] // heads, depth) if rows == 1 else query.shape[-3:]
    operands = [
        b.reshape(b.mul(query, node.attrs.scale), grouped),
        b.transpose(bias, (0, 2, 1)),
        *(b.reshape(cache, cache.shape[-3:]) for cache in (keys, values)),
    ]
    body = _body(b, *(operand.type for operand in operands))
    counts = [_visible_count(b, bias)]
    if guard:
        counts += [*guard.positions_to_read(b, keys), *guard.positions_to_read(b, values)]
    count = b.amax(b.concat(*map(b.flatten, counts), axis=0), axes=[0])
    results = b.emit(attend_to_filled, [count, *operands], body=body)
    return b.mul(b.reshape(b.concat(*results, axis=0), node.output.shape), sees_a_key)


def _reads_large_cache(node: Node) -> bool:
    if len(node.inputs) < 4 or node.attrs.causal or node.output.dtype != torch.float32:
        return False
    query, keys, values, mask = node.inputs
    if not all(x.made_by(ops.put) and x.type.is_static for x in (keys, values)) or mask.is_constant:
        return False
    heads, positions, depth = keys.type.max_shape[-3:]
    rows = query.shape[-2]
    is_one_sequence = all(size == 1 for size in (*node.output.shape[:-3], mask.shape[-3]))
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
    outer: Builder, query: TensorType, bias: TensorType, keys: TensorType, values: TensorType
) -> Graph:
    heads, positions, _ = keys.max_shape
    filled = dims.of(Symbol("filled", 1, positions))

    def cut(whole: TensorType) -> list[Value]:
        part = whole.with_shape((1, filled, whole.shape[2]))
        return [Value(part) for _ in range(whole.max_shape[0])]

    queries, (bias_rows,), head_keys, head_values = Value(query), cut(bias), cut(keys), cut(values)
    body = Graph([queries, bias_rows, *head_keys, *head_values])
    b = Builder(body, origin=outer.origin)
    addend, share = b.transpose(bias_rows, (0, 2, 1)), query.max_shape[0] // heads
    results = []
    for head, (key, value) in enumerate(zip(head_keys, head_values, strict=True)):
        scores = b.matmul(b.narrow(queries, 0, head * share, share), key, transpose_b=True)
        results.append(b.matmul(b.softmax(b.add(scores, addend)), value))
    body.set_results(results)
    return body
