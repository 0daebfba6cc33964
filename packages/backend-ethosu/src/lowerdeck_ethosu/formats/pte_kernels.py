"""The CPU kernels of a `.pte`: ExecuTorch's own, and conversions between floats and integers."""

import torch

from lowerdeck.backend import Fallback, LoweringTable, lowering, shapes_are_static, support_rule
from lowerdeck.ir import Node, Quantization, ops
from lowerdeck.pte import RUNTIME_KERNELS, KernelEmitter
from lowerdeck_ethosu import cpu_cost

_RUNTIME_RULES = RUNTIME_KERNELS.kernels.general_rules


@support_rule
def converts_floats(node: Node) -> str | None:
    """The conversion is between float32 and integers that have one scale for the whole tensor."""
    quants = [x.quant for x in (*node.inputs, node.output) if x.quant]
    fits = len(quants) == 1 and quants[0].is_per_tensor
    return None if fits else f"it converts {node.inputs[0].type} to {node.output.type}"


def _arguments(quant: Quantization | None) -> tuple[float, int, int, int, torch.dtype]:
    assert quant
    return quant.scale, quant.zero_point, *quant.limits, quant.dtype


@lowering(ops.quantize, rules=[converts_floats], exempt_from=_RUNTIME_RULES)
def quantize(out: KernelEmitter, node: Node) -> None:
    kernel, (x,) = "quantized_decomposed::quantize_per_tensor.out", node.inputs
    out.call(kernel, x, *_arguments(node.output.quant), into=node.output)


@lowering(ops.dequantize, rules=[converts_floats], exempt_from=_RUNTIME_RULES)
def dequantize(out: KernelEmitter, node: Node) -> None:
    kernel, (x,) = "quantized_decomposed::dequantize_per_tensor.out", node.inputs
    out.call(kernel, x, *_arguments(x.quant), None, into=node.output)


@lowering(ops.reinterpret, exempt_from=_RUNTIME_RULES)
def reinterpret(out: KernelEmitter, node: Node) -> None:
    out.bind(node.output, out.view(node.inputs[0], node.output.type))


def _kernels() -> LoweringTable:
    # Without this rule, a model with a dynamic shape would run entirely on the microcontroller.
    rules = [*_RUNTIME_RULES, shapes_are_static]
    table = LoweringTable(rules, [quantize, dequantize, reinterpret])
    table.by_op |= RUNTIME_KERNELS.kernels.by_op
    return table


CPU = Fallback(_kernels(), cpu_cost.fallback_cost)
