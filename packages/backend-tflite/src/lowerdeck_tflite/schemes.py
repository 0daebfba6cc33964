"""The quantization schemes of both targets. The lowerings' rules say what can be quantized."""

from dataclasses import replace

import torch

from lowerdeck.backend import Floats, Policy, Scheme, support_rule
from lowerdeck.ir import Node, Precision, Quantization, ops
from lowerdeck.passes import recurrence_by_unrolling
from lowerdeck.passes.integer import POLICY, needs_16_bits
from lowerdeck.tflite import kernel_scale

_INT8 = Quantization(torch.int8, axis=0)
_MICRO_WEIGHTS = [_INT8, Quantization(torch.int8)]
_INT4_BLOCKS = Quantization(torch.int8, axis=0, block=32, bits=4)


@support_rule
def steps_have_one_scale(node: Node) -> str | None:
    """The quantized weights of a recurrent layer's step have one scale.

    Each unrolled step would otherwise keep a multiplier for every channel in the arena.
    """
    x, weight, _ = node.inputs
    is_step = Precision.SEQUENCE in node.precision and x.rank == 2
    has_many = weight.quant and not weight.quant.is_per_tensor
    return "they have one for each channel" if is_step and has_many else None


def _is_delicate(node: Node) -> bool:
    """Return whether a node is a step of a norm, or gives a result that 8 bits are too few for."""
    return Precision.NORMALIZATION in node.precision or needs_16_bits(node)


def _result_type_with_floats(node: Node) -> torch.dtype | None:
    """Norms, masked scores, squares, residual sums ahead of a norm, and the gates and the state of
    a recurrent layer stay float.
    """
    is_recurrent_step = bool(node.precision & (Precision.SEQUENCE | Precision.GATED))
    if _is_delicate(node) or (is_recurrent_step and node.op is not ops.linear):
        return torch.float32
    return None


def _result_type_in_integers(node: Node) -> torch.dtype | None:
    """Norms stay float. Masked scores, squares, residual sums ahead of a norm, and the state of an
    LSTM or GRU take 16 bits.
    """
    if Precision.NORMALIZATION in node.precision:
        return torch.float32
    return torch.int16 if needs_16_bits(node) else None


# No kernel divides quantized tensors, so a division by a constant becomes a product.
_DIVISIONS = [each for each in POLICY.preparations if each.applies_to(ops.div)]
_WITH_FLOATS = Policy(
    result_type=_result_type_with_floats, preparations=_DIVISIONS, result_scale=kernel_scale
)
# Integer inputs and outputs suggest a core without an FPU, where every float operator is slow.
_IN_INTEGERS = Policy(
    floats=Floats.FALLBACK,
    result_type=_result_type_in_integers,
    preparations=[*_DIVISIONS, recurrence_by_unrolling],
    result_scale=kernel_scale,
)
_MICRO = replace(_WITH_FLOATS, for_integer_io=_IN_INTEGERS)

LITERT_SCHEMES = [
    Scheme("int8", torch.int8, policy=_WITH_FLOATS),
    Scheme("dynamic-int8", is_dynamic=True),
    Scheme("dynamic-int4", is_dynamic=True, weights=[_INT4_BLOCKS, _INT8]),
    Scheme("fp16", weights=[Quantization(torch.float16)]),
]
MICRO_SCHEMES = [
    Scheme("int8", torch.int8, weights=_MICRO_WEIGHTS, policy=_MICRO),
    Scheme("int16x8", torch.int16, weights=_MICRO_WEIGHTS, policy=_MICRO),
]
