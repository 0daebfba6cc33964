"""Gives each activation its width and range, from calibration and from how it is used."""

import math
from collections.abc import Iterable, Iterator

import torch

from lowerdeck.ir import Graph, Node, Quantization, Trait, Value, ops
from lowerdeck.ir.graph import HOLD
from lowerdeck.ir.inference import selects
from lowerdeck.ir.nesting import inner_inputs
from lowerdeck.quantize.calibration.held_out import Limits
from lowerdeck.quantize.calibration.histogram import Histogram
from lowerdeck.quantize.calibration.masks import (
    CARRY_MASKS,
    MASK_FLOOR,
    expect_masks,
    is_masked_maximum,
)
from lowerdeck.quantize.calibration.observations import ChannelMeans, Observations
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.selection import Selection, is_float32, is_layer, is_lossless
from lowerdeck.quantize.whole_numbers import holding_whole_numbers, whole_values

_MASK_MARGIN = 10.0
"""How far a masked score lies below every other, which leaves it a weight of at most 5e-5."""
SMALLEST_SCALE = 1e-30
_ROOM_PAST_LIMIT = 0.1
"""The share of a range that lies beyond an asserted limit, so that a violation can be seen."""

_EXPONENTIALS = (ops.softmax, ops.log_softmax, ops.exp)
# The results of these operators depend on the very values that clipping would lose.
_NEED_EXTREMES = (ops.argmax, ops.argmin, ops.amax, ops.amin, ops.softmax, ops.log_softmax)
# For each function, the range of inputs outside which it is flat, even at 16 bits.
_USEFUL_INPUTS = {
    ops.hardswish: (-3.0, math.inf),
    ops.gelu: (-5.0, math.inf),
    ops.tanh: (-6.0, 6.0),
    ops.exp: (-math.inf, math.inf),
}


def from_range(low: float, high: float, dtype: torch.dtype) -> Quantization:
    """Return a quantization that spans a range and holds zero exactly. At 16 bits, symmetric."""
    low, high = min(low, 0.0), max(high, 0.0)
    least, most = Quantization(dtype).limits
    if high - low < SMALLEST_SCALE:
        high = 1.0
    if dtype.itemsize > 1:
        return Quantization(dtype, max(-low, high) / most)
    scale = (high - low) / (most - least)
    return Quantization(dtype, scale, least + round(-low / scale))


class Ranges:
    """The quantization of each activation. Calibrate `observations` before asking for any.

    A value whose only user would discard part of it shares that user's range, so a layer takes the
    range of the ReLU after it. The value whose range is used is called its owner.
    """

    def __init__(self, graph: Graph, selection: Selection, options: Quantize) -> None:
        self._graph, self._selection, self._options = graph, selection, options
        self._owners: dict[Value, Value] = {}
        self._pooled: list[Value] = []
        """The values that are observed together with their owner."""
        self._needs_16_bits: set[Value] = set()
        self._masked: set[Value] = set()
        self._needs_extremes: set[Value] = set()
        self._chosen: dict[tuple[Value, int], tuple[float, float]] = {}
        self._limits: dict[Histogram, list[tuple[float, float]]] = {}
        self._whole = whole_values(graph)
        self._handed_out: set[tuple[Quantization, Histogram]] = set()
        self._has_headroom = False
        values = list(filter(is_float32, _in_running_order(graph)))
        for value in reversed(values):
            self._study_users(value)
        self.observations = self._empty_observations()

    def quantization(self, value: Value, dtype: torch.dtype) -> Quantization:
        """Return a value's quantization in this type, from PT2E's or else from calibration."""
        given = self._given(value) or self._given(self._scale_source(value))
        if given and given.width == 8 * dtype.itemsize:
            return given.shifted_to(dtype)
        if given:
            low, high = given.dequantize(torch.tensor(given.limits))
            return from_range(float(low), float(high), dtype)
        quant = from_range(*self._range(value, dtype), dtype)
        if self._owners[value] in self._whole:
            quant = holding_whole_numbers(quant)
        self._handed_out.add((quant, self.observations.histograms[self._owners[value]]))
        return quant

    def held_out_limits(self) -> Limits:
        """Return where each quantization given so far would saturate without the last batches."""
        return self.observations.held_out.limits(self._handed_out)

    def leave_headroom(self) -> None:
        """Extend each range by as much again as the last batches extended it."""
        self._has_headroom = True
        self._chosen.clear()

    def extend_past(self, value: Value, limits: Iterable[float], growth: float) -> None:
        """Extend a value's range past each limit that lies within `growth` times its span of it."""
        if histogram := self.observations.histograms.get(self._owners.get(value, value)):
            self._limits.setdefault(histogram, []).extend((limit, growth) for limit in limits)
            self._chosen.clear()

    def seen(self, value: Value) -> Histogram | None:
        """Return the histogram from which a value's range is chosen, if it has one."""
        return self.observations.histograms.get(self._owners.get(value, value))

    def leave_room_for_masks(self) -> list[Node]:
        """Make room in the ranges for masks that calibration never used, and return their nodes."""
        histograms = self.observations.histograms
        return expect_masks(
            self._graph, self._masked, lambda value: histograms.get(self._owners.get(value, value))
        )

    def dtype(self, value: Value, narrowest: torch.dtype) -> torch.dtype:
        """Return a value's type: PT2E's, or int16 if a 16-bit node reads it, or `narrowest`."""
        if given := self._given(value):
            return given.dtype
        return torch.int16 if value in self._needs_16_bits else narrowest

    def is_narrowed_for_user(self, value: Value) -> bool:
        """Return whether a value's range, if it has one, omits numbers that its user discards."""
        user = value.only_user
        return (
            value in self._selection.inside_chains
            or self._owners.get(value, value) is not value
            or bool(user and user in self._selection.static and user.op in _USEFUL_INPUTS)
        )

    def mask_magnitude(self, value: Value) -> float | None:
        """If a mask reaches a value, return the least magnitude that still masks every score."""
        histogram = self.observations.histograms.get(self._owners[value])
        if not histogram or not histogram.has_masked:
            return None
        low, high = self._range(value, torch.int8)
        return high - low

    def infinity_threshold(self, value: Value, quant: Quantization) -> float | None:
        """If a value can be minus infinity, return a number between that and all its others."""
        while value.producer and is_lossless(value.producer):
            value = value.producer.inputs[0]
        seen = self.observations.histograms.get(self._owners.get(value, value))
        if not seen or not seen.has_minus_infinity:
            return None
        lowest = (quant.limits[0] - quant.zero_point) * quant.scale
        return float(max((lowest + seen.low) / 2, lowest + 1.5 * quant.scale))

    def _given(self, value: Value) -> Quantization | None:
        """Return the quantization that PT2E gave a value, if any."""
        node = self._owners.get(value, value).made_by(ops.fake_quantize)
        return node.attrs.to if node and node in self._selection.static else None

    def _study_users(self, value: Value) -> None:
        """Record what a value's users need of its range. Call this for their results first."""
        static, owner = self._selection.static, value
        for user in filter(lambda user: user.outputs, value.users):
            passes_on = selects(user.op) or user.output in self._selection.inside_chains
            scheme = static.get(user)
            if (scheme and scheme.activations == torch.int16) or (
                selects(user.op) and scheme and user.output in self._needs_16_bits
            ):
                self._needs_16_bits.add(value)
            carries_mask = (passes_on or user.op in CARRY_MASKS) and user.output in self._masked
            if user.op in _EXPONENTIALS or is_masked_maximum(user) or carries_mask:
                self._masked.add(value)
            if user.op in _NEED_EXTREMES or (passes_on and user.output in self._needs_extremes):
                self._needs_extremes.add(value)
        for needs in (self._needs_16_bits, self._masked, self._needs_extremes):
            if not needs.isdisjoint(inner_inputs(value)):
                needs.add(value)
        is_nested_result = value in self._selection.nested_results
        if is_nested_result or any(user.op is HOLD for user in value.users):
            self._needs_extremes.add(value)
        if self._selection.boundary.get(value) == torch.int16:
            self._needs_16_bits.add(value)
        reader = value.only_user
        if (
            reader
            and self._shares_range_with_operand(reader)
            and not (value.made_by(ops.fake_quantize) or is_nested_result)
        ):
            owner = self._owners[reader.output]
        elif reader and self._can_pool_ranges(reader) and not value.made_by(ops.fake_quantize):
            owner = self._owners[reader.output]
            self._pooled.append(value)
        self._owners[value] = owner

    def _can_pool_ranges(self, node: Node) -> bool:
        """Return whether the target wants one range for a node's operand and result, and no reader
        of the result narrows that range, which would clip the operand too.
        """
        scheme, value = self._selection.static.get(node), node.outputs[0] if node.outputs else None
        if not scheme or not value or not scheme.policy.prefers_one_scale(node):
            return False
        while value is not self._owners[value]:
            reader = value.only_user
            if not reader or Trait.MOVEMENT not in reader.op.traits or reader.op is ops.slice:
                return False
            value = reader.output
        return not any(user.op in _USEFUL_INPUTS for user in value.users)

    def _shares_range_with_operand(self, node: Node) -> bool:
        """Return whether a node's operand may take the range of the node's result."""
        inside = self._selection.inside_chains
        return (
            node in self._selection.static
            and (selects(node.op) or node.op is ops.fake_quantize)
            and is_float32(node.output)
            and inside.isdisjoint((*node.inputs, node.output))
        )

    def _empty_observations(self) -> Observations:
        """Return empty observations for each value whose range or mean will be needed."""
        selection, watched = self._selection, Observations()
        needed = [x for x in selection.boundary if not self._given(self._scale_source(x))]
        needed += selection.nested_results
        for node in selection.static:
            needed += [x for x in node.inputs if x.producer not in selection.static]
            needed += [] if self._inherits(node) else node.outputs
            # A product may have to narrow a 16-bit operand, which then needs a range.
            if node.op is ops.matmul or is_layer(node):
                needed += [x for x in node.inputs if not self._given(self._scale_source(x))]
            if is_layer(node) and self._options.ranges == "mse":
                watched.means[node.inputs[0]] = ChannelMeans(_is_read_unevenly(node.inputs[0]))
        for value in needed:
            owner = self._owners.get(value)
            if owner and value not in selection.inside_chains and not self._given(value):
                watched.histograms[owner] = self._histogram(owner)
        for value in self._pooled:
            watched.histograms[value] = watched.histograms[self._owners[value]]
        self._tie_unrolled_steps(watched)
        # State and its next value are stored in one place, so they need one range.
        for target, value in self._graph.updates.items():
            if target in selection.boundary and not self._given(target):
                shared = watched.histograms[self._owners[target]]
                for each in (target, value, self._owners.get(value, value)):
                    watched.histograms[each] = shared
                self._needs_extremes.add(self._owners[target])
        self._tie_nested_results(watched)
        return watched

    def _tie_nested_results(self, watched: Observations) -> None:
        """Give a branch's or a loop's result one range with the inner values that it stands for.

        A carried value then has one type, which covers its initial value and every step's.
        """
        for node in self._graph.all_nodes():
            for position, result in enumerate(node.outputs):
                if result not in self._selection.nested_results:
                    continue
                shared = watched.histograms[result]
                for graph in node.subgraphs:
                    if position < vars(node.attrs).get("carried", 0):
                        watched.histograms[graph.inputs[position]] = shared
                    inner = graph.outputs[position]
                    if inner.producer and inner.only_user and inner in watched.histograms:
                        watched.histograms[inner] = shared

    def _tie_unrolled_steps(self, watched: Observations) -> None:
        """Give all steps of an unrolled layer one range, so that they share biases and scales."""
        firsts: dict[tuple[object, Value], Node] = {}
        for node in filter(is_layer, self._selection.static):
            first = firsts.setdefault((node.origin.identity, node.inputs[1]), node)
            for pair in ((node.inputs[0], first.inputs[0]), (node.output, first.output)):
                owner, shared = map(self._owners.get, pair)
                if owner in watched.histograms and shared in watched.histograms:
                    watched.histograms[owner] = watched.histograms[shared]
            if first.inputs[0] in watched.means:
                watched.means[node.inputs[0]] = watched.means[first.inputs[0]]

    def _scale_source(self, value: Value) -> Value:
        """Return the earliest value from which this one inherits its scale."""
        while (
            value.producer
            and value.producer in self._selection.static
            and self._inherits(value.producer)
        ):
            value = value.producer.inputs[0]
        return value

    def _inherits(self, node: Node) -> bool:
        """Return whether a node's result has the scale of its operand."""
        source = node.inputs[0] if node.inputs else None
        return bool(
            source
            and is_lossless(node)
            and source.producer in self._selection.static
            and source not in self._selection.inside_chains
        )

    def _histogram(self, value: Value) -> Histogram:
        return Histogram(MASK_FLOOR) if value in self._masked else Histogram()

    def _range(self, value: Value, dtype: torch.dtype) -> tuple[float, float]:
        owner = self._owners[value]
        key = owner, dtype.itemsize
        if key not in self._chosen:
            self._chosen[key] = self._choose(owner, dtype)
        return self._chosen[key]

    def _choose(self, value: Value, dtype: torch.dtype) -> tuple[float, float]:
        seen, options = self.observations.histograms[value], self._options
        if options.ranges == "mse":
            steps, is_symmetric = 256**dtype.itemsize - 1, dtype.itemsize > 1
            low, high = seen.least_error(steps, is_symmetric, value not in self._needs_extremes)
        elif options.ranges == "percentile":
            low, high = seen.percentile(options.percentile)
        else:
            low, high = seen.low, seen.high
        if self._has_headroom:
            down, up = self.observations.held_out.growth(seen)
            low, high = low - down, high + up
        if seen.has_masked and value in self._masked:
            low -= max(self._mask_magnitudes(value), default=_MASK_MARGIN)
        elif seen.has_masked:
            # Minus infinity must stay below every other value.
            low -= (high - low) / 16 or 1.0
        low, high = _past_limits(low, high, self._limits.get(seen, ()))
        least, most = _possible_results(value.producer)
        low, high = max(low, least), min(high, most)
        if value.users and all(user in self._selection.static for user in value.users):
            lows, highs = zip(
                *(self._useful_inputs(user, high) for user in value.users), strict=True
            )
            low, high = max(low, min(lows)), min(high, max(highs))
        return low, high

    def _mask_magnitudes(self, value: Value) -> Iterable[float]:
        """Yield how negative a mask must be, for each set of scores that it is added to."""
        for inner in inner_inputs(value):
            yield from self._mask_magnitudes(inner)
        for user in value.users:
            if user.op is ops.add and user.output not in self._selection.inside_chains:
                yield self.mask_magnitude(user.output) or _MASK_MARGIN
            elif Trait.MOVEMENT in user.op.traits or user.op in (ops.maximum, ops.add, ops.mul):
                yield from self._mask_magnitudes(user.output)

    def _useful_inputs(self, user: Node, high: float) -> tuple[float, float]:
        """Return the range of inputs that a function tells apart. Outside it, it is flat."""
        if user.op is ops.exp and user.output not in self._selection.inside_chains:
            return min(high, 0.0) - 12.0, math.inf
        return _USEFUL_INPUTS.get(user.op, (-math.inf, math.inf))


def _is_read_unevenly(value: Value) -> bool:
    """Return whether a convolution with a window or a stride reads a value."""
    convolutions = (user for user in value.users if user.op is ops.conv)
    return any({*x.inputs[1].shape[1:-1], *x.attrs.stride} != {1} for x in convolutions)


def _in_running_order(graph: Graph) -> Iterator[Value]:
    """Yield the inputs and the computed values of a graph and of its nested graphs."""
    yield from (*graph.inputs, *graph.states)
    for node in graph:
        for nested in node.subgraphs:
            yield from _in_running_order(nested)
        yield from node.outputs


def _past_limits(
    low: float, high: float, limits: Iterable[tuple[float, float]]
) -> tuple[float, float]:
    """Extend a range past each limit that lies within its growth factor times the span."""
    bounds, span = [low, high], (high - low) or 1.0
    for limit, growth in limits:
        if low - growth * span <= limit <= high + growth * span:
            margin = _ROOM_PAST_LIMIT * max(span, high - limit, limit - low)
            bounds += [limit - margin, limit + margin]
    return min(bounds), max(bounds)


def _possible_results(producer: Node | None) -> tuple[float, float]:
    """Return limits that a node's result never passes, however few samples were seen."""
    if producer and producer.op is ops.clamp:
        low, high = producer.attrs.low, producer.attrs.high
        return -math.inf if low is None else low, math.inf if high is None else high
    if producer and producer.op in (ops.sigmoid, ops.softmax, ops.tanh, ops.sin, ops.cos):
        return -1.0, 1.0
    return -math.inf, math.inf
