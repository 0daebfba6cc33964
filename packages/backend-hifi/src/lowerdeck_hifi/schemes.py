"""HiFi's quantization schemes.

A model with float inputs and outputs runs on a core with an FPU, so operators may stay float where
that is better. A model with integer inputs and outputs must run on a core without one.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import Floats, Policy, Quantizable, Route, Scheme, SupportRule
from lowerdeck.c_folder.kernels import c_function
from lowerdeck.ir import Node, Quantization, Trait, ops
from lowerdeck.passes import integer, recurrence_by_unrolling
from lowerdeck_hifi import gates
from lowerdeck_hifi.audio.operators import fft, stft
from lowerdeck_hifi.lowerings.windows import INTEGER_CONV_RULES, SIGNED_CONV_RULES

_CHEAP_IN_INTEGERS = (
    ops.max_pool, ops.avg_pool, ops.add, ops.sub, ops.mul, ops.minimum, ops.maximum, ops.where,
    ops.mean, ops.sum, ops.amax, ops.amin, ops.fake_quantize,
)  # fmt: skip


def _result_type_with_fpu(node: Node) -> torch.dtype | None:
    """An operator stays float where 8 bits are too few for it, or nnlib has no integer kernel for
    it. The linear layers of a recurrence give 16 bits, which cost no more cycles than 8.
    """
    if _is_better_in_float(node):
        return torch.float32
    return torch.int16 if node.op is ops.linear and gates.is_recurrent(node) else None


def _is_better_in_float(node: Node) -> bool:
    if node.op is ops.matmul:
        return False
    if node.op in (ops.conv, ops.linear):
        return not node.inputs[1].is_constant
    if node.op in (ops.lstm, ops.gru, ops.rnn):
        return False
    if gates.is_recurrent(node) or integer.needs_16_bits(node):
        return True
    is_table = Trait.ELEMENTWISE in node.op.traits and integer.POLICY.route(node) is Route.REWRITE
    return not (is_table or Trait.MOVEMENT in node.op.traits or node.op in _CHEAP_IN_INTEGERS)


def _result_type_without_fpu(node: Node) -> torch.dtype | None:
    """A power of two tensors, and a function of two from the C library, stay float. Spectra, masked
    scores, squares, residual sums ahead of a norm, and the steps of a recurrence take 16 bits.
    """
    is_function = node.op in (ops.pow, c_function)
    if is_function and integer.POLICY.route(node) is not Route.REWRITE:
        return torch.float32
    is_wide = node.op in (stft, fft) or _is_in_step(node)
    return torch.int16 if is_wide else integer.POLICY.result_type(node)


def _is_in_step(node: Node) -> bool:
    """Return whether a node is arithmetic of one recurrent step. The product over all steps' inputs
    is not: it is the layer's largest tensor, and its error does not accumulate.
    """
    is_product = node.op is ops.linear and node.output.rank == 2
    return gates.is_recurrent(node) and (is_product or Trait.ELEMENTWISE in node.op.traits)


def _policy(conv_rules: Sequence[SupportRule]) -> Policy:
    """Return the policy under which a convolution that meets some rules is quantized whole."""
    without_fpu = replace(
        integer.POLICY,
        result_type=_result_type_without_fpu,
        table=[Quantizable(Route.REWRITE, [ops.conv], conv_rules), *integer.POLICY.table],
        # A recurrent layer becomes a loop, whose step is quantized once.
        preparations=[x for x in integer.POLICY.preparations if x is not recurrence_by_unrolling],
        quantizes_constants=True,
        result_scale=gates.result_scale,
    )
    return Policy(
        without_fpu.table,
        Floats.NATIVE,
        result_type=_result_type_with_fpu,
        for_integer_io=without_fpu,
        result_scale=gates.result_scale,
    )


# nnlib's unsigned kernels take one scale for a whole tensor.
_UNSIGNED_WEIGHTS = Quantization(torch.uint8, zero_point=128)

SCHEMES = [
    Scheme("int8", torch.int8, policy=_policy(SIGNED_CONV_RULES)),
    Scheme("uint8", torch.uint8, weights=[_UNSIGNED_WEIGHTS], policy=_policy(INTEGER_CONV_RULES)),
    Scheme("int16x8", torch.int16, policy=_policy(SIGNED_CONV_RULES)),
]
