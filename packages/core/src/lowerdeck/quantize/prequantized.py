"""Keeps the quantization of a model that PT2E has quantized already.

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
    is_float32,
    is_layer,
    is_lossless,
)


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
    return max(matching, key=lambda scheme: scheme.activations in prequantized.activations).name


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
    """Return PT2E's quantization of a constant, unless a rewrite has changed its values."""
    quant, data = given.get(constant.name), constant.data
    if not quant or data is None:
        return None
    if quant.axis is not None and data.shape[:1] != quant.scales.shape:
        return None
    return quant if torch.allclose(quant.dequantize(quant.quantize(data)), data, 1e-6, 0) else None


def given_weight_scales(weight: Value, given: Mapping[str, Quantization]) -> torch.Tensor | None:
    """Return a scale for each output channel, if PT2E quantized this weight to symmetric int8."""
    quant = given_quantization(weight, given)
    if not quant or quant.dtype != torch.int8 or quant.zero_point:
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
    selection = Selection()
    dynamic_scheme = next((each for each in target.schemes if each.is_dynamic), None)
    for node in graph:
        if not is_layer(node):
            if scheme.activations:
                add_if_supported(node, scheme, lowerings, selection)
        elif given_weight_scales(node.inputs[1], given) is not None:
            is_dynamic = _is_quantized_dynamically(node.inputs[0])
            chosen = dynamic_scheme if is_dynamic else scheme
            if chosen and chosen.is_dynamic == is_dynamic:
                chosen = replace(chosen, weights=[INT8_PER_CHANNEL])
                add_if_supported(node, chosen, lowerings, selection)
    # Once a node is dropped, its users have a float operand, and may have to be dropped too.
    while unscaled := [node for node in selection.static if not _has_scales(node, selection)]:
        for node in unscaled:
            del selection.static[node]
            selection.weights.pop(node, None)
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
