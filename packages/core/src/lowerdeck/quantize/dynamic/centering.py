"""Subtracts the mean from a dynamic layer's input, and adds its share of the result to the bias.

The mean then takes up none of the input's levels, and meets no rounded weight.
"""

import torch

from lowerdeck.ir import Builder, Value, ops
from lowerdeck.quantize.dynamic.moments import Moments
from lowerdeck.quantize.dynamic.sharing import Group
from lowerdeck.quantize.dynamic.smoothing import LEAST_ROWS, estimate_noise

_USEFUL_NOISE_SHARES = (1e-4, 2 / 3)
"""The share of the noise that centering may leave. Less means that the rows were all alike."""


def is_worth_centering(group: Group, moments: Moments) -> bool:
    """Return whether a group's inputs come from norms, and have much less noise without their mean.

    Any other input may be far smaller than in calibration, and that mean would then drown it.
    """
    if moments.count < LEAST_ROWS or not all(map(_is_normalized, group.inputs)):
        return False
    sample, ones = moments.sample, torch.ones(group.columns)
    before, after = (
        estimate_noise(group.matrices, rows, ones)
        for rows in (sample, sample - moments.sums / moments.count)
    )
    least, most = _USEFUL_NOISE_SHARES
    return bool(least * before < after < most * before)


def _is_normalized(value: Value) -> bool:
    """Return whether a value is the result of a norm, whole or decomposed, with any gain."""
    while node := value.made_by(ops.reshape, ops.slice, ops.add, ops.mul, ops.div):
        variables = [x for x in node.inputs if not x.is_constant]
        if len(variables) != 1:
            return node.op is not ops.add and any(map(_is_root, variables))
        (value,) = variables
    return value.made_by(ops.layer_norm, ops.rms_norm) is not None


def _is_root(value: Value) -> bool:
    """Return whether a value is a square root for each row, or the reciprocal of one."""
    root = quotient.inputs[1] if (quotient := value.made_by(ops.div)) else value
    return value.shape[-1] == 1 and root.made_by(ops.sqrt, ops.rsqrt) is not None


def center(group: Group, means: torch.Tensor) -> None:
    """Subtract `means` from the group's inputs, and keep its layers' results."""
    for value, layers in group.inputs.items():
        graph, first = layers[0].graph, layers[0].node
        assert value.producer
        b = Builder.at(graph, first, value.producer.next)
        b.inherit(first, as_part=True)
        graph.replace_uses(value, b.sub(value, Value.constant(means)), [x.node for x in layers])
    for matrix in group.matrices:
        shift = matrix.data @ means
        for layer in matrix.layers:
            bias = layer.node.inputs[2]
            assert bias.data is not None
            shifted = Value.constant(bias.data + shift, bias.name)
            layer.graph.replace_uses(bias, shifted, [layer.node])
