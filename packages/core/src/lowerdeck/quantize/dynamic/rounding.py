"""Chooses the format of each dynamic linear layer's weights, and rounds them."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import torch
from tqdm import tqdm

from lowerdeck.backend import Compilation, LoweringTable
from lowerdeck.ir import Node, Quantization, State, Value
from lowerdeck.quantize import weights
from lowerdeck.quantize.dynamic.calls import Call, calibration_calls
from lowerdeck.quantize.dynamic.centering import center, is_worth_centering
from lowerdeck.quantize.dynamic.feedback import Feedback
from lowerdeck.quantize.dynamic.moments import Moments
from lowerdeck.quantize.dynamic.sensitivity import assumed_noise, noise_saved
from lowerdeck.quantize.dynamic.sharing import Group, Matrix, find_matrices, group_by_input
from lowerdeck.quantize.dynamic.smoothing import choose_factors, smooth
from lowerdeck.quantize.layer_schemes import LayerSchemes
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.selection import (
    INT8_PER_CHANNEL,
    dynamic_input_format,
    has_lowering,
    select,
)

RoundedWeights = Mapping[tuple[Value, Quantization], Value]
"""The quantized constant for each float weight and the format that was selected for it."""

_MOST_MOMENT_BYTES = 1 << 30
"""If all layers' moments take more memory than this, the batches are run several times."""
_WIDENING_BUDGET = 0.025
"""The share by which narrow weights may grow in all, so that some of them get 8 bits."""


def round_dynamic_layers(
    compilation: Compilation,
    schemes: LayerSchemes,
    options: Quantize,
    value_weights: Collection[Value],
) -> RoundedWeights:
    """Round the weights of a module's dynamic linear layers, and of the tables tied to them.

    With calibration, this may center and smooth inputs in the float graphs, keeping the results.
    `value_weights` compute the values of an attention.
    """
    module, lowerings, search = compilation.module, compilation.lowerings, options.ranges == "mse"
    selections = [(graph, select(graph, schemes, lowerings, {})) for graph in module.graphs]
    named = {
        node for _, each in selections for node in each.dynamic if schemes.is_named_by_user(node)
    }
    matrices = find_matrices(selections, named)
    assumed = {matrix: assumed_noise(matrix, value_weights) for matrix in matrices}
    calls = calibration_calls(options, module)
    for groups in _within_memory(group_by_input(matrices)) if calls else ():
        moments = _observe(groups, calls)
        for group in tqdm(groups, "Rounding weights", leave=False, disable=None):
            _round_calibrated(group, moments.pop(group), search)
    for matrix in matrices:
        matrix.rounded = matrix.rounded or _nearest(matrix, _scaled(matrix, matrix.format, search))
    _widen({m: assumed[m] for m in matrices if _can_widen(m, named, lowerings)}, calls, search)
    return {
        (use.weight, use.format): matrix.rounded
        for matrix in matrices
        for use in (*matrix.layers, *matrix.lookups)
        if matrix.rounded
    }


def _within_memory(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Split the groups into runs whose moments fit in memory together."""
    run: list[Group] = []
    size = 0
    for group in groups:
        if run and size + Moments.bytes_for(group.columns) > _MOST_MOMENT_BYTES:
            yield run
            run, size = [], 0
        run.append(group)
        size += Moments.bytes_for(group.columns)
    if run:
        yield run


def _observe(groups: Sequence[Group], calls: Sequence[Call]) -> dict[Group, Moments]:
    """Run the calls, and return the moments of each group's inputs."""
    moments = {group: Moments(group.columns) for group in groups}
    by_value = {value: moments[group] for group in groups for value in group.inputs}
    state: dict[State, torch.Tensor] = {}
    for call in tqdm(calls, "Calibrating", leave=False, disable=None):
        call.run(state, by_value, lambda value, tensor: by_value[value].add(tensor))
    return moments


def _round_calibrated(group: Group, moments: Moments, search: bool) -> None:
    """Center and smooth a group's inputs and round its matrices, if calibration reaches them."""
    if not moments.is_usable:
        return
    means = moments.center() if is_worth_centering(group, moments) else None
    if (factors := choose_factors(group.matrices, moments)) is not None:
        smooth(group, factors)
        moments.divide(factors)
    if means is not None:
        center(group, means if factors is None else means / factors)
    if not (feedback := Feedback.of(moments)):
        return
    for matrix in group.matrices:
        quant = _scaled(matrix, matrix.format, search, feedback.costs)
        stored = feedback.round(matrix.data, quant)
        matrix.rounded = Value.constant(stored, matrix.layers[0].weight.name, quant)


def _scaled(
    matrix: Matrix, format: Quantization, search: bool, costs: torch.Tensor | None = None
) -> Quantization:
    return weights.with_scales(format, weights.weight_scales(matrix.data, format, search, costs))


def _nearest(matrix: Matrix, quant: Quantization) -> Value:
    return weights.quantized_weight(matrix.layers[0].weight, quant, is_given=False)


def _can_widen(matrix: Matrix, named: set[Node], lowerings: LoweringTable) -> bool:
    """Return whether a matrix is narrow, and both the user and the target allow it 8 bits."""
    return matrix.format.width < 8 and all(
        node not in named
        and has_lowering(
            lowerings, node, [dynamic_input_format(node), INT8_PER_CHANNEL, None], None
        )
        for node in (use.node for use in matrix.layers)
    )


def _widen(matrices: Mapping[Matrix, float], calls: Sequence[Call], search: bool) -> None:
    """Give 8 bits to the matrices that save the most noise for each added byte, within the budget.

    `matrices` has the noise to assume for each, if the calls do not measure it.
    """
    room = _WIDENING_BUDGET * sum(_bytes(each, each.format) for each in matrices)
    growth = {each: _bytes(each, INT8_PER_CHANNEL) - _bytes(each, each.format) for each in matrices}
    affordable = [each for each in matrices if growth[each] <= room]
    saved = None
    if calls and affordable:
        saved = noise_saved({m: _scaled(m, INT8_PER_CHANNEL, False) for m in affordable}, calls)
    gains = saved or matrices
    for matrix in sorted(affordable, key=lambda each: -gains[each] / growth[each]):
        if gains[matrix] > 0 and growth[matrix] <= room:
            room -= growth[matrix]
            matrix.rounded = _nearest(matrix, _scaled(matrix, INT8_PER_CHANNEL, search))


def _bytes(matrix: Matrix, format: Quantization) -> float:
    """Return the size of a matrix in a format. A block's scale has 16 bits, and a row's 32."""
    rows, columns = matrix.data.shape
    return rows * (columns * format.width / 8 + (2 * columns / format.block if format.block else 4))
