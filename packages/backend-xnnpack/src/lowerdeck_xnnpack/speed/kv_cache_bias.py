"""Computes how much of a key-value cache attention must read, and the mask's bias for that part.

This happens once in a call, for all the layers that share a mask.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from lowerdeck.backend import lowering
from lowerdeck.ir import (
    Builder,
    Dim,
    Graph,
    Node,
    Symbol,
    TensorType,
    Value,
    dims,
    operator,
    run_graph,
    with_size,
)
from lowerdeck.passes import may_hold_nan
from lowerdeck.pte import BodyEmitter
from lowerdeck_xnnpack.operators import fill_or_negate, nan_indicator
from lowerdeck_xnnpack.speed.band_mask import BandMask, find_band_mask
from lowerdeck_xnnpack.speed.masked_attention import MaskedAttention

_MASKED_BIAS_GAP = 1e30
"""A key whose bias is twice this far below its row's maximum has a weight of exactly zero."""
_FINITE_FILL = torch.finfo(torch.float32).min / 4
"""A bias that hides a key, and keeps the scores finite for a query that sees none."""


@dataclass(frozen=True)
class FilledBias:
    """What attention needs of its mask."""

    count: Value
    """The number of positions to read."""
    packed: Value
    """The result of `packed_bias`, for the stacked queries of each key head or of all alike."""
    sees_a_key: Value | None
    """Any factor for each query's result, which is 0 if it sees no key and else 1."""


def filled_size(positions: int) -> Dim:
    """Return the size that stands, in a body, for the number of positions to read."""
    return dims.of(Symbol("filled", 1, positions))


def _packed_type(count: TensorType, whole: TensorType, *_: TensorType, body: Graph) -> TensorType:
    (bias,) = body.outputs
    return bias.type.with_shape((*bias.shape[:2], whole.shape[0]))


@operator(_packed_type)
def packed_bias(
    count: torch.Tensor, whole: torch.Tensor, *others: torch.Tensor, body: Graph
) -> torch.Tensor:
    """A bias of shape [heads, rows, count], stored densely at the start of a larger tensor.

    `body` computes it from the first `count` rows of `whole`, and from the `others`. The result has
    room for all rows of `whole`, and the rest of it is never read.
    """
    (bias,) = run_graph(body, [whole[: int(count)], *others])
    unused = bias.new_zeros(bias[..., 0].numel() * (len(whole) - int(count)))
    return torch.cat([bias.flatten(), unused]).view(*bias.shape[:2], len(whole))


@lowering(packed_bias)
def call_on_short_view(emitter: BodyEmitter, node: Node) -> None:
    out, (count, whole, *others) = emitter.tensors, node.inputs
    assert node.body
    start = out.prefix_view(whole, node.body.inputs[0].type, 0, count, axis=0)
    out.result(node.output)
    result = out.prefix_view(node.output, node.body.outputs[0].type, 0, count, axis=2)
    emitter.call_body([start, *map(out.slot, others), result])


def filled_bias(b: Builder, attention: MaskedAttention, least: Sequence[Value]) -> FilledBias:
    """Prepare a mask, so that attention reads at least as many positions as any of `least` says."""
    band = find_band_mask(attention.mask)
    if band and (band.fill is None or band.fill <= -2 * _MASKED_BIAS_GAP):
        return _from_band(b, attention, band, least)
    return _from_whole_mask(b, attention, least)


def _from_band(
    b: Builder, attention: MaskedAttention, band: BandMask, least: Sequence[Value]
) -> FilledBias:
    """Compute the bias from each query's first and last key, for the positions to read only."""
    first, last = band.ends(b)
    sees_a_key = b.clamp(b.add(b.sub(last, first), 1.0), 0.0, 1.0)
    gives_zeros = attention.is_operator and band.fill in (None, -math.inf)
    fill = _FINITE_FILL if gives_zeros or band.fill is None else band.fill
    needed = b.add(last, 1.0)
    if not gives_zeros:
        # A query that sees no key gives weight to all of them.
        needed = b.add(needed, b.mul(b.sub(1.0, sees_a_key), float(band.positions)))
    count = _count(b, [needed, *least], band.positions)

    ends = [
        x if x.shape[1] == 1 else b.concat(*[x] * attention.group, axis=1) for x in (first, last)
    ]
    indices = b.constant(torch.arange(float(band.positions)))
    inner = _body_on(b, indices, *ends)
    keys, first, last = inner.graph.inputs
    outside = inner.add(
        *(inner.clamp(inner.sub(*x), 0.0, 1.0) for x in ((first, keys), (keys, last)))
    )
    bias = inner.mul(inner.clamp(outside, high=1.0), max(fill, torch.finfo(torch.float32).min))
    # Zero times infinity would be NaN, so minus infinity comes from an overflow.
    inner.graph.set_results([inner.mul(bias, 2.0) if fill == -math.inf else bias])
    packed = b.apply(packed_bias, count, indices, *ends, body=inner.graph)
    return FilledBias(count, packed, sees_a_key if gives_zeros else None)


def _from_whole_mask(b: Builder, attention: MaskedAttention, least: Sequence[Value]) -> FilledBias:
    """Compute the bias for all positions, and search it for the last one that is visible."""
    bias, sees_a_key = attention.bias(b)
    bias = b.reshape(bias, bias.shape[-3:])
    own_heads, own_rows, positions = bias.type.max_shape
    count = _count(b, [_visible_count(b, bias), *least], positions)
    if own_heads > 1:
        rows = attention.query.shape[-2]
        bias = b.broadcast(bias, (own_heads, rows, positions))
        bias = b.reshape(bias, (own_heads // attention.group, attention.group * rows, positions))
    by_position = b.transpose(bias, (2, 0, 1))
    inner = _body_on(b, by_position)
    copies = attention.group if own_heads == 1 < own_rows else 1
    by_row = inner.transpose(inner.graph.inputs[0], (1, 2, 0))
    inner.graph.set_results([inner.concat(*[by_row] * copies, axis=1)])
    return FilledBias(count, b.apply(packed_bias, count, by_position, body=inner.graph), sees_a_key)


def _body_on(outer: Builder, whole: Value, *others: Value) -> Builder:
    """Return a builder for the body of a `packed_bias` with these operands."""
    shape = with_size(whole.shape, 0, filled_size(whole.type.max_shape[0]))
    inputs = [Value(whole.type.with_shape(shape)), *(Value(x.type) for x in others)]
    return Builder(Graph(inputs), origin=outer.origin)


def _count(b: Builder, counts: Sequence[Value], positions: int) -> Value:
    """Return the largest element of some tensors, limited to the range from 1 to `positions`."""
    numbers = b.concat(*map(b.flatten, counts), axis=0)
    if not numbers.type.is_static:
        # A maximum over a dynamic axis would leave the delegate.
        most = numbers.type.max_elements
        numbers = b.narrow(b.pad_axis(numbers, 0, 0, most), 0, 0, most)
    return b.clamp(b.amax(numbers, axes=[0]), 1.0, float(positions))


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
