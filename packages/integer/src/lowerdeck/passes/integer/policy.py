"""The quantization policy of a target that runs `lower_to_integers` after the pass `quantize`."""

import torch

from lowerdeck.backend import Floats, Policy, Quantizable, Route, data_is, support_rule
from lowerdeck.ir import Node, Trait, dtype_name, ops
from lowerdeck.passes import conv_by_matmul, recurrence_by_unrolling, rewrites_in, uniform
from lowerdeck.passes.integer import preparations
from lowerdeck.passes.integer.dynamic_range import needs_16_bits

# These have integer rewrites of their own. Decomposed, each of their parts would round once more.
_COMPOSITE = (
    ops.layer_norm, ops.rms_norm, ops.softmax, ops.log_softmax,
    ops.sum, ops.mean, ops.cumsum, ops.argmin, ops.prelu, ops.floor_div, ops.remainder,
)  # fmt: skip


@support_rule
def operands_are_float32(node: Node) -> str | None:
    """The operands are float32."""
    others = (x.dtype for x in node.inputs if x.dtype != torch.float32)
    return next((f"one is {dtype_name(dtype)}" for dtype in others), None)


@support_rule
def gives_float32(node: Node) -> str | None:
    """The result is float32."""
    dtype = node.output.dtype
    return None if dtype == torch.float32 else f"it is {dtype_name(dtype)}"


@support_rule
def fits_a_table(node: Node) -> str | None:
    """The operator is a function of one tensor, and any other operands are single numbers."""
    tensors = {x for x in node.inputs if uniform(x) is None}
    if len(tensors) != 1:
        return f"it has {len(tensors)} tensors"
    tensor = tensors.pop()
    is_variable = tensor.shape == node.output.shape and not tensor.is_constant
    return None if is_variable else "that tensor is constant or broadcast"


def _result_type(node: Node) -> torch.dtype | None:
    """Masked scores, squares, residual sums ahead of a norm, and the state of an LSTM or GRU take
    16 bits.
    """
    return torch.int16 if needs_16_bits(node) else None


_from_integers = data_is(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

POLICY = Policy(
    [
        Quantizable(Route.REWRITE, _COMPOSITE, [operands_are_float32]),
        Quantizable(
            Route.REWRITE, [Trait.ELEMENTWISE], [operands_are_float32, gives_float32, fits_a_table]
        ),
        Quantizable(Route.REWRITE, [ops.cast], [_from_integers, gives_float32]),
        Quantizable(Route.DECOMPOSE),
    ],
    Floats.NONE,
    result_type=_result_type,
    preparations=[conv_by_matmul, *rewrites_in(preparations), recurrence_by_unrolling],
    quantizes_constants=False,
)
"""The policy for a target that runs `lower_to_integers`. Adapt it with `dataclasses.replace`."""
