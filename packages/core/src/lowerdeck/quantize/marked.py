"""Selection for a model that PT2E has quantized: what its marks enclose, and nothing else."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from lowerdeck.backend import LoweringTable, Scheme, Target
from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.pt2e import Prequantized
from lowerdeck.ir import Builder, Graph, Node, Quantization, Trait, Value, dtype_name, ops, selects
from lowerdeck.passes import Replacement, Rewrite
from lowerdeck.quantize.selection import Selection, consider, is_exact, is_layer, is_real


def implied_scheme(target: Target, prequantized: Prequantized) -> str:
    """The target's scheme that fits what PT2E chose."""
    widths = {dtype.itemsize for dtype in prequantized.activations}
    fitting = [
        scheme
        for scheme in target.schemes
        if (
            scheme.activations.itemsize == min(widths, default=0)
            if scheme.activations
            else scheme.is_dynamic and not widths
        )
    ]
    if not fitting:
        found = " and ".join(sorted(map(dtype_name, prequantized.activations))) or "dynamic"
        raise UnsupportedError(
            f"PT2E gave this model {found} activations, which {target.name} does not take. "
            "Compile the float model with `ld.Quantize` instead."
        )
    return max(fitting, key=lambda scheme: scheme.activations in prequantized.activations).name


def marks_as(dtype: torch.dtype | None) -> Rewrite:
    """Moves marks between int8 and uint8, which only shifts the zero point."""

    def shift_mark(b: Builder, node: Node) -> Replacement:
        quant: Quantization = node.attrs.to
        if (
            not dtype
            or quant.dtype == dtype
            or quant.dtype.itemsize != dtype.itemsize
            or quant.is_dynamic
        ):
            return None
        return b.like(node, node.inputs[0], to=quant.shifted_to(dtype))

    return Rewrite((ops.fake_quantize,), shift_mark)


def given_form(constant: Value, given: Mapping[str, Quantization]) -> Quantization | None:
    """PT2E's quantization of a constant, if the constant still lies on that grid."""
    quant, data = given.get(constant.name), constant.data
    if (
        not quant
        or data is None
        or (quant.axis is not None and data.shape[:1] != quant.scales.shape)
    ):
        return None
    return quant if torch.allclose(quant.dequantize(quant.quantize(data)), data, 1e-6, 0) else None


def given_weight_scales(weight: Value, given: Mapping[str, Quantization]) -> torch.Tensor | None:
    """One for each output channel, if PT2E made this weight symmetric int8."""
    quant = given_form(weight, given)
    if not quant or quant.dtype != torch.int8 or quant.zero_point:
        return None
    return quant.scales.expand(weight.type.max_shape[0])


def select_marked(
    graph: Graph,
    target: Target,
    scheme: Scheme,
    lowerings: LoweringTable,
    given: Mapping[str, Quantization],
) -> Selection:
    selection = Selection()
    dynamic = next((each for each in target.schemes if each.is_dynamic), None)
    for node in graph:
        if not is_layer(node):
            if scheme.activations and node.op is not ops.aten and not node.body:
                consider(node, scheme, lowerings, selection)
        elif given_weight_scales(node.inputs[1], given) is not None:
            chosen = dynamic if _is_marked_dynamic(node.inputs[0]) else scheme
            if chosen and chosen.is_dynamic == _is_marked_dynamic(node.inputs[0]):
                consider(
                    node,
                    replace(chosen, weights=[Quantization(torch.int8, axis=0)]),
                    lowerings,
                    selection,
                )
    while unfit := [node for node in selection.static if not _has_scales(node, selection)]:
        for node in unfit:
            del selection.static[node]
            selection.weights.pop(node, None)
    return selection


def _is_marked_dynamic(value: Value) -> bool:
    while value.producer and Trait.MOVEMENT in value.producer.op.traits and value.producer.inputs:
        value = value.producer.inputs[0]
    mark = value.made_by(ops.fake_quantize)
    return bool(mark and mark.attrs.to.is_dynamic)


def _has_scales(node: Node, selection: Selection) -> bool:
    if node.op is ops.fake_quantize:
        return True
    operands = [x for x in node.inputs if is_real(x) and not x.is_constant]
    if not operands or any(x.producer not in selection.static for x in operands):
        return False
    reader = node.output.only_user
    while reader in selection.static and reader and selects(reader.op):
        reader = reader.output.only_user
    is_marked = reader in selection.static and reader is not None and reader.op is ops.fake_quantize
    return is_marked or is_exact(node)
