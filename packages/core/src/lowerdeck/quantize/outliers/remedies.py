"""Finds the layers that outliers leave too few of an activation's steps, and mends them.

Each layer's rounding noise is predicted from the histograms of calibration, so a model without
outliers costs no further pass. Where the noise is harmful, the outlier channels' scale is moved
into the weights. The layers for which that is impossible or not enough get a finer scheme.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from lowerdeck.backend import Compilation, Scheme
from lowerdeck.ir import Graph, Node, Value, ops
from lowerdeck.passes.heap import release_temporaries
from lowerdeck.quantize.calibration.observations import Observations
from lowerdeck.quantize.calibration.ranges import Ranges
from lowerdeck.quantize.layer_schemes import LayerSchemes
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.outliers.channel_groups import ChannelGroup, find_group
from lowerdeck.quantize.outliers.equalization import ChannelStatistics, best_factors
from lowerdeck.quantize.selection import Selection, add_if_supported, is_layer, is_lossless

# These are the noise of one layer's activations, relative to a typical result of that layer.
# Activations with a bell-shaped distribution give about 0.015.
_HARMFUL = 0.05
_NOTICEABLE = 0.02
_HARMFUL_IN_ALL = 0.08
"""The limit on the root of the summed squares of all layers' noise, in a model with outliers."""
_TYPICAL_SHARE = 0.9
"""Magnitudes above this quantile are clamped to it, so that outliers do not count as signal."""


class Calibrated(NamedTuple):
    """The nodes of a graph that are to be quantized, and the ranges that calibration gave them."""

    selection: Selection
    ranges: Ranges


class Outliers:
    """The handling of outliers in one compilation, and the record of it for the report."""

    def __init__(self, compilation: Compilation, schemes: LayerSchemes, options: Quantize) -> None:
        self._schemes, self._lowerings, self._options = schemes, compilation.lowerings, options
        self._finer = next(iter(schemes.finer), None)
        methods = Counter(
            storage
            for graph in compilation.module.graphs
            for storage in set(map(_storage, graph.constants()))
        )
        self._shared_by_methods = {storage for storage, count in methods.items() if count > 1}
        self._rescaled: list[Node] = []

    def remedies(self) -> dict[str, list[str]]:
        """Return the layers that were changed, under `rescaled` or the name of their new scheme."""
        changes = [(layer, "rescaled") for layer in self._rescaled]
        changes += [(layer, scheme.name) for layer, scheme in self._schemes.raised.items()]
        names: dict[str, dict[str, None]] = {}
        for layer, remedy in changes:
            names.setdefault(remedy, {})[layer.origin.module or layer.op.name] = None
        return {remedy: list(layers) for remedy, layers in names.items()}

    def mend(
        self,
        graph: Graph,
        calibrated: Calibrated,
        select: Callable[[], Selection],
        observe: Callable[[Observations], object],
    ) -> Calibrated:
        """Edit a float graph and its layers' schemes, and return the calibration that then holds.

        `select` selects the graph's nodes anew, and `observe` runs the batches for statistics.
        """

        def calibrate() -> Calibrated:
            selection = select()
            ranges = Ranges(graph, selection, self._options)
            if ranges.observations.histograms:
                observe(ranges.observations)
            return Calibrated(selection, ranges)

        noise = _predict_noise(calibrated)
        if max(noise.values(), default=0) <= _HARMFUL:
            return calibrated
        if self._equalize(graph, calibrated.selection, noise, observe):
            calibrated = calibrate()
            noise = _predict_noise(calibrated)
        return calibrate() if self._raise(calibrated.selection, noise) else calibrated

    def _equalize(
        self,
        graph: Graph,
        selection: Selection,
        noise: Mapping[Node, float],
        observe: Callable[[Observations], object],
    ) -> bool:
        """Rescale the inputs of noisy layers where that helps, and return whether it did."""

        def may_change(node: Node, constant: Value) -> bool:
            is_shared = not constant.only_user or _storage(constant) in self._shared_by_methods
            # A shared vector may be copied, but a copy of a shared matrix would grow the file.
            return not is_shared or constant.type.max_elements in constant.shape

        groups: list[ChannelGroup] = []
        for layer in (layer for layer, amount in noise.items() if amount > _NOTICEABLE):
            is_new = not any(layer in group.readers for group in groups)
            if is_new and (group := find_group(layer.inputs[0], may_change)):
                groups.append(group)
        if not groups:
            return False
        seen = {x.inputs[0]: ChannelStatistics() for group in groups for x in group.readers}
        observe(Observations(means=dict(seen)))
        seen = {value: statistics for value, statistics in seen.items() if statistics.rows}
        formats = {layer: selection.weights[layer] for layer in noise}
        count = len(self._rescaled)
        # A group changes the rows of the layers that write it. The last goes first, so that each
        # layer is judged with the weights that it will have.
        for group in reversed(groups):
            if (factors := best_factors(group, seen, formats)) is not None:
                group.rescale(graph, factors)
                self._rescaled[count:count] = group.readers
        return len(self._rescaled) > count

    def _raise(self, selection: Selection, noise: Mapping[Node, float]) -> bool:
        """Give the finer scheme to layers that are still noisy, and return whether any got it."""
        finer = self._finer
        if not finer:
            return False

        layers = [layer for layer in noise if self._can_raise(layer, finer)]
        if finer.is_dynamic:
            layers = _worth_making_dynamic(layers, selection, noise)
        else:
            layers = [layer for layer in layers if noise[layer] > _HARMFUL]
        self._schemes.raised.update(dict.fromkeys(layers, finer))
        return bool(layers)

    def _can_raise(self, layer: Node, scheme: Scheme) -> bool:
        trial = Selection()
        add_if_supported(layer, scheme, self._lowerings, trial)
        return layer in trial.weights and not self._schemes.is_named_by_user(layer)


def _worth_making_dynamic(
    layers: Sequence[Node], selection: Selection, noise: Mapping[Node, float]
) -> list[Node]:
    """Return all the layers that dynamic activations help at little cost, or none if unneeded.

    A dynamic linear layer is about as fast as a static one, and has a scale for each row. A
    convolution has one for each image, so it gains only a result that is not rounded.
    """
    sources = {layer: _static_sources(layer, selection) for layer in noise}
    read_by_layers = {source for each in sources.values() for source in each}
    chosen: dict[Node, None] = {}
    for layer in layers:
        is_cheap = layer.op is ops.linear or layer not in read_by_layers
        if is_cheap and all(source in chosen for source in sources[layer]):
            chosen[layer] = None
    amounts = [noise[layer] for layer in chosen]
    is_needed = max(amounts, default=0) > _HARMFUL or math.hypot(*amounts) > _HARMFUL_IN_ALL
    return list(chosen) if is_needed else []


def _static_sources(layer: Node, selection: Selection) -> list[Node]:
    """Return the layers whose results reach a layer without leaving static quantization."""
    nodes = [layer]
    for node in nodes:
        if node is layer or not is_layer(node):
            producers = dict.fromkeys(x.producer for x in node.inputs if x.producer)
            nodes += [each for each in producers if each in selection.static and each not in nodes]
    return list(filter(is_layer, nodes[1:]))


def _predict_noise(calibrated: Calibrated) -> dict[Node, float]:
    """Return the noise from rounding each 8-bit layer's input and result, over a typical result."""
    selection, ranges = calibrated.selection, calibrated.ranges
    noise = {}
    for layer, scheme in selection.static.items():
        if not is_layer(layer) or not scheme.activations or scheme.activations.itemsize > 1:
            continue
        (x, weight, _), y = layer.inputs, layer.output
        inputs, results = ranges.seen(x), ranges.seen(y)
        if not inputs or not results or not (signal := results.typical_power(_TYPICAL_SHARE)):
            continue
        assert weight.data is not None
        gains = weight.data.flatten(1).norm(dim=1).square()
        release_temporaries(layer)
        gain = float(gains.clamp(max=gains.quantile(_TYPICAL_SHARE)).mean())
        power = ranges.quantization(x, scheme.activations).scale ** 2 * inputs.nonzero_share * gain
        if y not in selection.boundary and not _is_read_only_by(y, selection.weights):
            power += ranges.quantization(y, ranges.dtype(y, scheme.activations)).scale ** 2
        noise[layer] = (power / 12 / signal) ** 0.5
    return noise


def _is_read_only_by(value: Value, layers: Collection[Node]) -> bool:
    """Return whether only these layers read a value, whose rounding then counts as their noise."""
    return all(
        user in layers or (is_lossless(user) and _is_read_only_by(user.output, layers))
        for user in value.users
    )


def _storage(constant: Value) -> int:
    assert constant.data is not None
    return constant.data.untyped_storage().data_ptr()
