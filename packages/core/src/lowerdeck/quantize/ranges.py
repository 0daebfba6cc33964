"""Gives each activation its width and range, from calibration and from how it is used."""

import math
from collections.abc import Iterable

import torch

from lowerdeck.ir import Graph, Node, Quantization, Trait, Value, ops, selects
from lowerdeck.quantize.calibration import ChannelMeans, Observations
from lowerdeck.quantize.histogram import Histogram
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.selection import Selection, is_exact, is_layer, is_real

MASK_FLOOR = -9000.0
"""On the way to a softmax, numbers below this only hide things. The mildest in use is -10000."""
_HIDING_MARGIN = 10.0
"""How far below every real score a hidden one lies, which leaves it a weight of 5e-5 at most."""
_SMALLEST_SCALE = 1e-30
_ROOM_PAST_LIMIT = 0.1
"""The share of a range that lies beyond an asserted limit, where it shows the limit broken."""

_EXPONENTIALS = (ops.softmax, ops.log_softmax, ops.exp)
_CARRY_MASKS = (ops.add, ops.sub, ops.mul, ops.div)
# What these give depends on the very values that clipping would lose.
_NEED_EXTREMES = (ops.argmax, ops.argmin, ops.amax, ops.amin, ops.softmax, ops.log_softmax)
_FLATTENING = {
    ops.hardswish: (-3.0, math.inf),
    ops.gelu: (-5.0, math.inf),
    ops.tanh: (-6.0, 6.0),
    ops.exp: (-math.inf, math.inf),
}


def from_range(low: float, high: float, dtype: torch.dtype) -> Quantization:
    """The quantization that spans a range and holds zero exactly. A 16-bit one is symmetric."""
    low, high = min(low, 0.0), max(high, 0.0)
    least, most = Quantization(dtype).limits
    if high - low < _SMALLEST_SCALE:
        high = 1.0
    if dtype.itemsize > 1:
        return Quantization(dtype, max(-low, high) / most)
    scale = (high - low) / (most - least)
    return Quantization(dtype, scale, least + round(-low / scale))


class Ranges:
    """Calibrate `observations`, and then ask for quantizations."""

    def __init__(self, graph: Graph, selection: Selection, options: Quantize) -> None:
        self._graph, self._selection, self._options = graph, selection, options
        self._owners: dict[Value, Value] = {}
        self._wide: set[Value] = set()
        self._masked: set[Value] = set()
        self._extreme: set[Value] = set()
        self._chosen: dict[tuple[Value, int], tuple[float, float]] = {}
        self._limits: dict[Histogram, list[tuple[float, float]]] = {}
        produced = (y for node in graph for y in node.outputs)
        values = list(filter(is_real, (*graph.inputs, *graph.states, *produced)))
        for value in reversed(values):
            self._study_users(value)
        self.observations = self._what_to_watch()

    def quantization(self, value: Value, dtype: torch.dtype) -> Quantization:
        given = self._mark(value) or self._mark(self._origin_of(value))
        if given and given.width == 8 * dtype.itemsize:
            return given.shifted_to(dtype)
        if given:
            ends = given.dequantize(torch.tensor(given.limits))
            return from_range(float(ends[0]), float(ends[1]), dtype)
        return from_range(*self._range(value, dtype), dtype)

    def reach_past(self, value: Value, limits: Iterable[float], growth: float) -> None:
        """Extend a value's range past each limit that lies within `growth` times its span of it."""
        if histogram := self.observations.histograms.get(self._owners.get(value, value)):
            self._limits.setdefault(histogram, []).extend((limit, growth) for limit in limits)

    def dtype(self, value: Value, narrowest: torch.dtype) -> torch.dtype:
        """A value takes 16 bits if a node that wants them reads it."""
        if given := self._mark(value):
            return given.dtype
        return torch.int16 if value in self._wide else narrowest

    def is_cut_for_user(self, value: Value) -> bool:
        """Whether a value has no range, or one that leaves out what its user would discard."""
        user = value.only_user
        return (
            value in self._selection.inside_chains
            or self._owners.get(value, value) is not value
            or bool(user and user in self._selection.static and user.op in _FLATTENING)
        )

    def hiding_depth(self, value: Value) -> float | None:
        """If a mask reaches this value, the size of a number that hides as well as any larger."""
        histogram = self.observations.histograms.get(self._owners[value])
        if not histogram or not histogram.hides:
            return None
        low, high = self._range(value, torch.int8)
        return high - low

    def finite_floor(self, value: Value, quant: Quantization) -> float | None:
        """If a value can be minus infinity, a number between its steps for that and the others."""
        while value.producer and is_exact(value.producer):
            value = value.producer.inputs[0]
        seen = self.observations.histograms.get(self._owners.get(value, value))
        if not seen or not seen.has_minus_infinity:
            return None
        lowest = (quant.limits[0] - quant.zero_point) * quant.scale
        return float(max((lowest + seen.low) / 2, lowest + 1.5 * quant.scale))

    def _mark(self, value: Value) -> Quantization | None:
        """The quantization that PT2E gave a value."""
        mark = self._owners.get(value, value).made_by(ops.fake_quantize)
        return mark.attrs.to if mark and mark in self._selection.static else None

    def _study_users(self, value: Value) -> None:
        static, owner = self._selection.static, value
        for user in filter(lambda user: user.outputs, value.users):
            passes_on = selects(user.op) or user.output in self._selection.inside_chains
            scheme = static.get(user)
            if (scheme and scheme.activations == torch.int16) or (
                selects(user.op) and scheme and user.output in self._wide
            ):
                self._wide.add(value)
            if user.op in _EXPONENTIALS or (
                (passes_on or user.op in _CARRY_MASKS) and user.output in self._masked
            ):
                self._masked.add(value)
            if user.op in _NEED_EXTREMES or (passes_on and user.output in self._extreme):
                self._extreme.add(value)
        if self._graph.end in value.users:
            self._extreme.add(value)
        if self._selection.ends.get(value) == torch.int16:
            self._wide.add(value)
        # Whatever the only user would discard needs no room, so a layer takes its ReLU's range.
        reader = value.only_user
        if reader and self._hands_range_back(reader) and not value.made_by(ops.fake_quantize):
            owner = self._owners[reader.output]
        self._owners[value] = owner

    def _hands_range_back(self, node: Node) -> bool:
        inside = self._selection.inside_chains
        return (
            node in self._selection.static
            and (selects(node.op) or node.op is ops.fake_quantize)
            and is_real(node.output)
            and inside.isdisjoint((*node.inputs, node.output))
        )

    def _what_to_watch(self) -> Observations:
        selection, watched = self._selection, Observations()
        needed = list(selection.ends)
        for node in selection.static:
            needed += [x for x in node.inputs if x.producer not in selection.static]
            needed += [] if self._inherits(node) else node.outputs
            # These may have to narrow a 16-bit operand.
            if node.op is ops.matmul or is_layer(node):
                needed += [x for x in node.inputs if not self._mark(self._origin_of(x))]
            if is_layer(node) and self._options.ranges == "mse":
                watched.means[node.inputs[0]] = ChannelMeans()
        for value in needed:
            owner = self._owners.get(value)
            if owner and value not in selection.inside_chains and not self._mark(value):
                watched.histograms[owner] = self._histogram(owner)
        self._tie_unrolled_steps(watched)
        # State and its next value are stored in one place, so they need one range.
        for target, value in self._graph.updates.items():
            if target in selection.ends and not self._mark(target):
                shared = watched.histograms[self._owners[target]]
                for each in (target, value, self._owners.get(value, value)):
                    watched.histograms[each] = shared
                self._extreme.add(self._owners[target])
        return watched

    def _tie_unrolled_steps(self, watched: Observations) -> None:
        """With one range for all steps of a layer, they share their biases and scales too."""
        firsts: dict[tuple[object, Value], Node] = {}
        for node in filter(is_layer, self._selection.static):
            first = firsts.setdefault((node.origin.identity, node.inputs[1]), node)
            for pair in ((node.inputs[0], first.inputs[0]), (node.output, first.output)):
                owner, shared = map(self._owners.get, pair)
                if owner in watched.histograms and shared in watched.histograms:
                    watched.histograms[owner] = watched.histograms[shared]
            if first.inputs[0] in watched.means:
                watched.means[node.inputs[0]] = watched.means[first.inputs[0]]

    def _origin_of(self, value: Value) -> Value:
        """The value whose scale this one inherits."""
        while (
            value.producer
            and value.producer in self._selection.static
            and self._inherits(value.producer)
        ):
            value = value.producer.inputs[0]
        return value

    def _inherits(self, node: Node) -> bool:
        source = node.inputs[0] if node.inputs else None
        return bool(
            source
            and is_exact(node)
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
            low, high = seen.least_error(steps, is_symmetric, value not in self._extreme)
        elif options.ranges == "percentile":
            low, high = seen.percentile(options.percentile)
        else:
            low, high = seen.low, seen.high
        if seen.hides and value in self._masked:
            low -= max(self._depths_downstream(value), default=_HIDING_MARGIN)
        elif seen.hides:
            # Minus infinity must stay below every other value.
            low -= (high - low) / 16 or 1.0
        low, high = _past_limits(low, high, self._limits.get(seen, ()))
        least, most = _possible(value.producer)
        low, high = max(low, least), min(high, most)
        if value.users and all(user in self._selection.static for user in value.users):
            lows, highs = zip(*(self._telling(user, high) for user in value.users), strict=True)
            low, high = max(low, min(lows)), min(high, max(highs))
        return low, high

    def _depths_downstream(self, value: Value) -> Iterable[float]:
        """A mask must reach down far enough to sink the highest score that it is added to."""
        for user in value.users:
            if user.op is ops.add and user.output not in self._selection.inside_chains:
                yield self.hiding_depth(user.output) or _HIDING_MARGIN
            elif Trait.MOVEMENT in user.op.traits or user.op in (ops.maximum, ops.add, ops.mul):
                yield from self._depths_downstream(user.output)

    def _telling(self, user: Node, high: float) -> tuple[float, float]:
        """The inputs that a function tells apart. Past them it is flat, even at 16 bits."""
        if user.op is ops.exp and user.output not in self._selection.inside_chains:
            return min(high, 0.0) - 12.0, math.inf
        return _FLATTENING.get(user.op, (-math.inf, math.inf))


def _past_limits(
    low: float, high: float, limits: Iterable[tuple[float, float]]
) -> tuple[float, float]:
    ends, span = [low, high], (high - low) or 1.0
    for limit, growth in limits:
        if low - growth * span <= limit <= high + growth * span:
            margin = _ROOM_PAST_LIMIT * max(span, high - limit, limit - low)
            ends += [limit - margin, limit + margin]
    return min(ends), max(ends)


def _possible(producer: Node | None) -> tuple[float, float]:
    """Limits that a result never passes, however few samples were seen."""
    if producer and producer.op is ops.clamp:
        low, high = producer.attrs.low, producer.attrs.high
        return -math.inf if low is None else low, math.inf if high is None else high
    if producer and producer.op in (ops.sigmoid, ops.softmax, ops.tanh, ops.sin, ops.cos):
        return -1.0, 1.0
    return -math.inf, math.inf
