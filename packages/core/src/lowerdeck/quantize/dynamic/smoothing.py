"""Chooses and applies channel factors for dynamic layers, where each input row has one scale."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.ir import Builder, Node, Value
from lowerdeck.quantize.dynamic.moments import Moments
from lowerdeck.quantize.dynamic.sharing import Group, Matrix, Use
from lowerdeck.quantize.outliers.channel_groups import find_group
from lowerdeck.quantize.outliers.factors import candidate_factors, least_noisy
from lowerdeck.quantize.selection import is_layer

_STRENGTHS = (0.25, 0.4, 0.55, 0.7, 0.85)
_MOST_NOISE_LEFT = 0.85
"""An input is smoothed only if that leaves at most this share of the noise's power."""
LEAST_ROWS = 32
"""With fewer rows of calibration data, a channel may be loud or off center by chance."""
_SAMPLED_WEIGHT_ROWS = 256
_LARGEST_FACTOR = 64.0
_MOST_LOOKUP_ERROR_GROWTH = 3.0
"""How much coarser the rows of a table may get, for the sake of the layer that shares it."""


def choose_factors(matrices: Sequence[Matrix], moments: Moments) -> torch.Tensor | None:
    """Return the factor to divide each input channel by, or None if none would help enough."""
    if moments.count < LEAST_ROWS:
        return None

    def noise(factors: torch.Tensor) -> torch.Tensor:
        ones = torch.ones_like(factors)
        for table in (matrix for matrix in matrices if matrix.lookups):
            most_error = _MOST_LOOKUP_ERROR_GROWTH * _lookup_error(table, ones)
            if _lookup_error(table, factors) > most_error:
                return torch.tensor(torch.inf)
        return estimate_noise(matrices, moments.sample, factors)

    candidates = candidate_factors(moments.squares.sqrt(), _STRENGTHS)
    # A quiet channel is never amplified, since it may be loud on other data.
    return least_noisy([x.clamp(1, _LARGEST_FACTOR) for x in candidates], noise, _MOST_NOISE_LEFT)


def estimate_noise(
    matrices: Sequence[Matrix], sample: torch.Tensor, factors: torch.Tensor
) -> torch.Tensor:
    """Estimate the power of the noise in the layers' results, up to a constant factor."""
    rows = sample / factors
    input_step = ((rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)) / 255).square().mean()
    energies, total = rows.square().mean(0), torch.zeros(())
    for matrix in matrices:
        weight = _some_rows(matrix) * factors
        block = matrix.format.block or len(factors)
        peaks = weight.abs().unflatten(1, (-1, block)).amax(2)
        steps = (peaks / (matrix.format.limits[1] + 0.5)).square().mean(0)
        from_weights = steps @ energies.view(-1, block).sum(1)
        total += len(matrix.data) * (from_weights + input_step * weight.square().sum(1).mean())
    return total


def _lookup_error(table: Matrix, factors: torch.Tensor) -> torch.Tensor:
    """Estimate the rounding error of the rows that a lookup gives, up to a constant factor."""
    peaks = (_some_rows(table) * factors).abs().amax(1)
    return (peaks.square().sum() * factors.pow(-2).sum()).sqrt()


def _some_rows(matrix: Matrix) -> torch.Tensor:
    return matrix.data[:: math.ceil(len(matrix.data) / _SAMPLED_WEIGHT_ROWS)]


def smooth(group: Group, factors: torch.Tensor) -> None:
    """Divide the group's inputs by `factors`, and multiply its weights' columns by them."""
    for value, layers in group.inputs.items():
        _divide_input(value, layers, factors)
    for matrix in group.matrices:
        matrix.data = matrix.data * factors
        scaled: dict[Value, Value] = {}
        for use in (*matrix.layers, *matrix.lookups):
            weight = scaled.setdefault(use.weight, Value.constant(matrix.data, use.weight.name))
            use.graph.replace_uses(use.weight, weight, [use.node])
        for lookup in matrix.lookups:
            rows = lookup.node.output
            _divide_for(lookup, rows, list(rows.users), factors)


def _divide_input(value: Value, layers: Sequence[Use], factors: torch.Tensor) -> None:
    """Divide the layers' input, within the gain of the norm before them if there is one."""
    graph, readers = layers[0].graph, [layer.node for layer in layers]
    # An earlier layer cannot take the factors, since its weights may be rounded already.
    linked = find_group(value, lambda node, _: node in readers or not is_layer(node))
    if linked and set(linked.readers) == set(readers):
        linked.divide(graph, factors)
    else:
        _divide_for(layers[0], value, readers, factors)


def _divide_for(use: Use, value: Value, readers: Sequence[Node], factors: torch.Tensor) -> None:
    """Make `readers` read a value with its channels divided by `factors`."""
    before = value.producer.next if value.producer else use.graph.end.next
    b = Builder.at(use.graph, use.node, before)
    b.inherit(use.node, as_part=True)
    use.graph.replace_uses(value, b.mul(value, Value.constant(1 / factors)), readers)
