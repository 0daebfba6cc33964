"""Reads the scales of a model that PT2E has already quantized, by calibration or by training.

Such a model is imported as a float graph, in which its weights are dequantized. The quantizer needs
their original scales to get the same integers back.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from lowerdeck.frontend.stored_tensors import stored_tensor
from lowerdeck.ir import Quantization

_NAMESPACE = "quantized_decomposed"


@dataclass(frozen=True)
class Prequantized:
    """The quantization that PT2E chose for a model."""

    activations: frozenset[torch.dtype]
    """The types of the activations with fixed scales. Empty if all are quantized dynamically."""
    constants: Mapping[str, Quantization]
    """The quantization of each weight, by the name of the stored tensor."""


def find_prequantized(program: ExportedProgram) -> Prequantized | None:
    """Return the quantization that PT2E chose, or None if it quantized no activation."""
    stored = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    activations, constants, is_dynamic = set(), {}, False
    for node in program.graph.nodes:
        if not str(node.target).startswith(f"{_NAMESPACE}.dequantize_per_"):
            continue
        source, *arguments = node.args
        is_pair = str(source.target).startswith(f"{_NAMESPACE}.quantize_per_")
        name = stored.get((source.args[0] if is_pair else source).name)
        given: list[Any] = [
            stored_tensor(program, target)
            if isinstance(x, fx.Node) and (target := stored.get(x.name))
            else x
            for x in arguments
        ]
        if any(isinstance(x, fx.Node) for x in given):
            is_dynamic = True
        elif not name:
            activations |= {given[4]} if is_pair and "per_tensor" in str(node.target) else set()
        elif quant := _weight_quantization(str(node.target), *given):
            constants[name] = quant
    return Prequantized(frozenset(activations), constants) if activations or is_dynamic else None


def _weight_quantization(op: str, scale: Any, zero_point: Any, *rest: Any) -> Quantization | None:
    """Return the quantization that a dequantize call gives a weight, if the IR can express it."""
    if "per_tensor" in op:
        return Quantization(rest[2], float(scale), int(zero_point))
    is_symmetric = zero_point is None or not zero_point.any()
    return (
        Quantization(rest[3]).with_scales(scale) if "per_channel." in op and is_symmetric else None
    )
