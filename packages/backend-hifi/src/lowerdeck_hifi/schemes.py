"""HiFi's quantization schemes.

A model with float inputs and outputs runs on a core with an FPU, so operators may stay float where
that is better. A model with integer inputs and outputs must run on a core without one.
"""

from dataclasses import replace

import torch

from lowerdeck.backend import Floats, Policy, Quantizable, Route, Scheme
from lowerdeck.c_folder.kernels import c_function
from lowerdeck.ir import Node, Precision, Quantization, Trait, ops
from lowerdeck.passes import integer, recurrence_by_unrolling
from lowerdeck_hifi.audio.operators import fft, stft
from lowerdeck_hifi.lowerings.windows import INTEGER_CONV_RULES

_CHEAP_IN_INTEGERS = (
    ops.max_pool, ops.avg_pool, ops.add, ops.sub, ops.mul, ops.minimum, ops.maximum, ops.where,
    ops.mean, ops.sum, ops.amax, ops.amin, ops.fake_quantize,
)  # fmt: skip
# Quantized steps are unrolled. A longer sequence stays a loop, whose own products are float.
_MOST_UNROLLED_STEPS = 64


def _result_type_with_fpu(node: Node) -> torch.dtype | None:
    """An operator stays float where 8 bits are too few for it, or nnlib has no integer kernel for
    it. The linear layers of an LSTM or GRU give 16 bits, which cost no more cycles than 8.
    """
    if _is_better_in_float(node):
        return torch.float32
    return torch.int16 if node.op is ops.linear and Precision.GATED in node.precision else None


def _is_better_in_float(node: Node) -> bool:
    if node.op is ops.matmul:
        return False
    if node.op in (ops.conv, ops.linear):
        return not node.inputs[1].is_constant
    if node.op in (ops.lstm, ops.gru, ops.rnn):
        return node.output.type.max_shape[0] > _MOST_UNROLLED_STEPS
    if Precision.GATED in node.precision or integer.needs_16_bits(node):
        return True
    is_table = Trait.ELEMENTWISE in node.op.traits and integer.POLICY.route(node) is Route.REWRITE
    return not (is_table or Trait.MOVEMENT in node.op.traits or node.op in _CHEAP_IN_INTEGERS)


def _result_type_without_fpu(node: Node) -> torch.dtype | None:
    """A power of two tensors, and a function of two from the C library, stay float. Spectra, masked
    scores, squares, residual sums ahead of a norm, and the state of an LSTM or GRU take 16 bits.
    """
    is_function = node.op in (ops.pow, c_function)
    if is_function and integer.POLICY.route(node) is not Route.REWRITE:
        return torch.float32
    return torch.int16 if node.op in (stft, fft) else integer.POLICY.result_type(node)


_WITHOUT_FPU = replace(
    integer.POLICY,
    result_type=_result_type_without_fpu,
    table=[Quantizable(Route.REWRITE, [ops.conv], INTEGER_CONV_RULES), *integer.POLICY.table],
    quantizes_constants=True,
)
_WITH_FPU = Policy(
    _WITHOUT_FPU.table,
    Floats.NATIVE,
    result_type=_result_type_with_fpu,
    preparations=[recurrence_by_unrolling],
    for_integer_io=_WITHOUT_FPU,
)

# nnlib's unsigned kernels take one scale for a whole tensor.
_UNSIGNED_WEIGHTS = Quantization(torch.uint8, zero_point=128)

SCHEMES = [
    Scheme("int8", torch.int8, policy=_WITH_FPU),
    Scheme("uint8", torch.uint8, weights=[_UNSIGNED_WEIGHTS], policy=_WITH_FPU),
    Scheme("int16x8", torch.int16, policy=_WITH_FPU),
]
