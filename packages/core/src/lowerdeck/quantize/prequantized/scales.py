"""Keeps the quantization of a model that PT2E, or through `adoption` another tool, has quantized.

Import turns each of the model's quantize/dequantize pairs into one `fake_quantize` node, and
records the quantization of its constants by name.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowerdeck.backend import LoweringTable, Scheme, Target
from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.pt2e import Prequantized
from lowerdeck.ir import Builder, Graph, Node, Quantization, Trait, Value, dtype_name, ops
from lowerdeck.ir.inference import selects
from lowerdeck.passes import Replacement, Rewrite
from lowerdeck.quantize.selection import (
    INT8_PER_CHANNEL,
    Selection,
    add_if_supported,
    has_lowering,
    is_float32,
    is_layer,
    is_lossless,
)

_OFF_GRID = 2e-4
"""How far, in steps, float32 rounding may move a scaled weight from its integer."""


def implied_scheme(target: Target, prequantized: Prequantized) -> str:
    """Return the name of the target's scheme whose activations match those that PT2E chose."""
    widths = {dtype.itemsize for dtype in prequantized.activations}
    matching = [
        scheme
        for scheme in target.schemes
        if (
            scheme.activations.itemsize == min(widths, default=0)
            if scheme.activations
            else scheme.is_dynamic and not widths
        )
    ]
    if not matching:
        found = " and ".join(sorted(map(dtype_name, prequantized.activations))) or "dynamic"
        raise UnsupportedError(
            f"PT2E gave this model {found} activations, which {target.name} does not take. "
            "Compile the float model with `ld.Quantize` instead."
        )

    def fit(scheme: Scheme) -> tuple[bool, int]:
        held = (format_for(quant, scheme) for quant in prequantized.constants.values())
        return scheme.activations in prequantized.activations, sum(map(bool, held))

    return max(matching, key=fit).name


def match_signedness(dtype: torch.dtype | None) -> Rewrite:
    """Return a rewrite that moves each `fake_quantize` between int8 and uint8, to match `dtype`."""

    def shift_zero_point(b: Builder, node: Node) -> Replacement:
        quant: Quantization = node.attrs.to
        if not dtype or quant.is_dynamic:
            return None
        if quant.dtype == dtype or quant.dtype.itemsize != dtype.itemsize:
            return None
        return b.like(node, node.inputs[0], to=quant.shifted_to(dtype))

    return Rewrite((ops.fake_quantize,), shift_zero_point)


def given_quantization(constant: Value, given: Mapping[str, Quantization]) -> Quantization | None:
    """Return the model's own quantization of a constant, unless a rewrite has left its grid."""
    quant, data = given.get(constant.name), constant.data
    if not quant or data is None:
        return None
    if not data.numel() or (quant.block and (data.dim() != 2 or data.shape[1] % quant.block)):
        return None
    count = data.numel() // quant.block if quant.block else data.shape[0] if data.dim() else 1
    fits = quant.axis is None or len(quant.scales) == count
    if fits and torch.allclose(quant.dequantize(quant.quantize(data)), data, 1e-6, 0):
        return quant
    return _rescaled(quant, data.reshape(count, -1)) if data.dim() > 1 else None


def _rescaled(quant: Quantization, rows: torch.Tensor) -> Quantization | None:
    """Find the scales of rows of integers into which a factor, such as a batch norm, is folded.

    A row's largest element is a whole number of steps, so each such number is tried.
    """
    if quant.dtype != torch.int8 or quant.zero_point:
        return None
    low, high = quant.limits
    peaks = rows.abs().amax(1)
    scales, pending = torch.full_like(peaks, float(quant.scales.min())), peaks.nonzero()[:, 0]
    for peak_steps in range(-low, 0, -1):
        trial = peaks[pending] / peak_steps
        steps = rows[pending] / trial[:, None]
        fits = (((steps - steps.round()).abs() < _OFF_GRID) & (steps < high + 0.5)).all(1)
        scales[pending[fits]] = trial[fits]
        pending = pending[~fits]
        if not len(pending):
            return quant.with_scales(scales)
    return None


def format_for(given: Quantization, scheme: Scheme) -> Quantization | None:
    """Return a scheme's first weight format that holds a weight's own integers and scales."""
    for format in scheme.weights:
        has_room = format.dtype == given.dtype and format.width >= given.width
        if format.block and given.block:
            has_scales = given.block % format.block == 0
        else:
            has_scales = not format.block and not given.block and format.axis is not None
        if has_room and has_scales and not given.zero_point:
            return replace(format, block=given.block)
    return None


def given_blocks(
    weight: Value, format: Quantization, given: Mapping[str, Quantization]
) -> Value | None:
    """Return a weight's own integers in a format with blocks, if that format holds them."""
    quant = given_quantization(weight, given) if format.block else None
    if not quant or not format.block or weight.data is None or quant.width > format.width:
        return None
    block = quant.block or weight.data.shape[1]
    if quant.zero_point or block % format.block:
        return None
    # Files keep the scales of blocks in bfloat16.
    scales = quant.scales.expand(weight.data.numel() // block).bfloat16()
    stored = replace(format, block=block).with_scales(scales)
    return Value.constant(quant.quantize(weight.data), weight.name, stored)


def given_weight_scales(weight: Value, given: Mapping[str, Quantization]) -> torch.Tensor | None:
    """Return a scale for each output channel, if PT2E quantized this weight to symmetric int8."""
    quant = given_quantization(weight, given)
    if not quant or quant.dtype != torch.int8 or quant.zero_point or quant.block:
        return None
    return quant.scales.expand(weight.type.max_shape[0])


def select_prequantized(
    graph: Graph,
    target: Target,
    scheme: Scheme,
    lowerings: LoweringTable,
    given: Mapping[str, Quantization],
) -> Selection:
    """Select the nodes whose operands and results PT2E gave scales, and no others."""
    selection, with_int8_weights = Selection(), []
    dynamic_schemes = [each for each in target.schemes if each.is_dynamic]
    for node in graph:
        if not is_layer(node):
            if scheme.activations:
                add_if_supported(node, scheme, lowerings, selection)
        elif _is_quantized_dynamically(node.inputs[0]):
            quant = given_quantization(node.inputs[1], given)
            for each in dynamic_schemes:
                if quant and node not in selection.weights and (format := format_for(quant, each)):
                    add_if_supported(node, replace(each, weights=[format]), lowerings, selection)
        elif given_weight_scales(node.inputs[1], given) is not None:
            with_int8_weights.append(node)
            if scheme.activations:
                chosen = replace(scheme, weights=[INT8_PER_CHANNEL])
                add_if_supported(node, chosen, lowerings, selection)
    # Once a node is dropped, its users have a float operand, and may have to be dropped too.
    while unscaled := [node for node in selection.static if not _has_scales(node, selection)]:
        for node in unscaled:
            del selection.static[node]
            selection.weights.pop(node, None)
    for node in with_int8_weights:
        # A layer with float data may still read its weights as integers.
        if has_lowering(lowerings, node, [None, INT8_PER_CHANNEL, None], None):
            selection.weights.setdefault(node, INT8_PER_CHANNEL)
    return selection


def _is_quantized_dynamically(value: Value) -> bool:
    while value.producer and Trait.MOVEMENT in value.producer.op.traits and value.producer.inputs:
        value = value.producer.inputs[0]
    rounding = value.made_by(ops.fake_quantize)
    return bool(rounding and rounding.attrs.to.is_dynamic)


def _has_scales(node: Node, selection: Selection) -> bool:
    """Return whether a node's operands are quantized, and its result's scale is known."""
    if node.op is ops.fake_quantize:
        return True
    operands = [x for x in node.inputs if is_float32(x) and not x.is_constant]
    if not operands or any(x.producer not in selection.static for x in operands):
        return False
    reader = node.output.only_user
    while reader and reader in selection.static and selects(reader.op):
        reader = reader.output.only_user
    is_given = reader is not None and reader in selection.static and reader.op is ops.fake_quantize
    return is_given or is_lossless(node)
