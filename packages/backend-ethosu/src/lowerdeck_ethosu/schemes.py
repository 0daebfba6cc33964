"""Ethos-U's quantization schemes, and the operators that the NPU runs quantized.

The pass `integers` rewrites each of those with the NPU's integer operators. Any other operator is
decomposed, or else stays float on the CPU.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import (
    DataRule,
    Floats,
    Policy,
    Quantizable,
    Route,
    Scheme,
    SupportRule,
    align,
    constant_bias,
    constant_weights,
    shapes_are_static,
    support_rule,
)
from lowerdeck.ir import Node, Op, Precision, Trait, dtype_name, ops
from lowerdeck.passes import integer
from lowerdeck_ethosu import rules
from lowerdeck_ethosu.lowerings.native import tosa_lowering
from lowerdeck_ethosu.rewrites.upsampling import u85_interpolates
from lowerdeck_tosa import api as tosa

_ARITHMETIC = (ops.add, ops.sub, ops.mul, ops.div, ops.maximum, ops.minimum, ops.prelu, ops.where)
_COMPARISONS = (ops.equal, ops.not_equal, ops.less, ops.less_equal)
_REDUCTIONS = (ops.sum, ops.mean, ops.amax, ops.amin, ops.argmax, ops.argmin, ops.cumsum)
_NORMS = (ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm)
_FUNCTIONS = (
    *(ops.abs, ops.neg, ops.ceil, ops.floor, ops.round, ops.remainder, ops.floor_div, ops.pow),
    *(ops.exp, ops.log, ops.sqrt, ops.rsqrt, ops.sin, ops.cos, ops.erf, ops.tanh, ops.sigmoid),
    *(ops.elu, ops.gelu, ops.hardswish, ops.leaky_relu),
)
_PRODUCTS_PER_RESCALE = 256
"""The products that a U85 of middle size computes in the time that it rescales one sum."""


@support_rule
def floats_are_float32(node: Node) -> str | None:
    """Floating-point tensors are float32."""
    floats = {x.dtype for x in (*node.inputs, *node.outputs) if x.dtype.is_floating_point}
    if others := floats - {torch.float32}:
        return f"one is {min(map(dtype_name, others))}"
    return None if floats else "no tensor is floating-point"


@support_rule
def plain_or_depthwise_2d(node: Node) -> str | None:
    """The convolution is two-dimensional, and has one group or one for each input channel."""
    x, groups = node.inputs[0], node.attrs.groups
    if x.rank != 4:
        return f"it is {x.rank - 2}-dimensional"
    return None if groups in (1, x.shape[-1]) else f"it has {groups} groups"


@support_rule
def global_or_strides_fit(node: Node) -> str | None:
    """Strides are at most 3, unless one window covers the input."""
    return None if rules.covers_input(node) else rules.strides_fit.check(node)


@support_rule
def phases_would_idle(node: Node) -> str | None:
    """The layer is deep, and its window is no multiple of its stride.

    Any other is faster as plain convolutions, one for each phase of the stride: those multiply the
    zeros that fill the window, but Vela runs the rescale of a transposed convolution on its own.
    """
    (_, *window, depth), stride = node.inputs[1].type.max_shape, node.attrs.stride
    zeros = math.prod(map(align, window, stride)) - math.prod(window)
    is_wasteful = zeros * depth > _PRODUCTS_PER_RESCALE * math.prod(stride)
    return None if is_wasteful else f"it has {depth} channels and a window of {window}"


def _geometry_rules(integer_op: Op) -> list[SupportRule]:
    """Return TOSA's rules for an integer operator, without those on the type of its data."""
    return [rule for rule in tosa_lowering(integer_op).rules if not isinstance(rule, DataRule)]


def _row(operators: Sequence[Op], *limits: SupportRule) -> Quantizable:
    return Quantizable(Route.REWRITE, operators, [floats_are_float32, *tosa.RULES, *limits])


_CONSTANT_PARAMETERS = (constant_weights, constant_bias)
_TABLE = [
    # TOSA's rules do not apply here, since the CPU moves any quantized data that the NPU cannot.
    Quantizable(Route.REWRITE, [Trait.MOVEMENT], [floats_are_float32, shapes_are_static]),
    _row((*_ARITHMETIC, *_COMPARISONS, *_REDUCTIONS, *_NORMS)),
    _row((ops.cast, ops.clamp, ops.fake_quantize, ops.resize_bilinear)),
    _row(_FUNCTIONS, integer.fits_a_table),
    _row([ops.linear], *_CONSTANT_PARAMETERS),
    _row(
        [ops.conv],
        *_CONSTANT_PARAMETERS,
        plain_or_depthwise_2d,
        rules.strides_fit_or_plain,
        rules.channels_fit,
    ),
    _row([ops.matmul], rules.one_batch_axis),
    _row([ops.max_pool], *_geometry_rules(ops.max_pool)),
    _row([ops.avg_pool], *_geometry_rules(ops.max_pool), global_or_strides_fit),
]
_TRANSPOSED_CONV = _row(
    [ops.conv_transpose],
    *_CONSTANT_PARAMETERS,
    *_geometry_rules(ops.integer_conv_transpose),
    phases_would_idle,
)


def _result_type(node: Node) -> torch.dtype | None:
    """Masked scores, squares, residual sums ahead of a norm, and the state of an LSTM or GRU take
    16 bits. An LSTM's last cell state does not: it accumulates no further, and a 16-bit table for
    its `tanh` would be slow.
    """
    return torch.int16 if integer.needs_16_bits(node) and not _is_last_cell_state(node) else None


def _is_last_cell_state(node: Node) -> bool:
    return (
        Precision.GATED in node.precision
        and node.op is ops.add
        and all(x.made_by(ops.mul) for x in node.inputs)
        and not any(user.op is ops.mul for user in node.output.users)
    )


def _schemes(policy: Policy) -> list[Scheme]:
    return [replace(scheme, policy=policy) for scheme in tosa.SCHEMES]


_POLICY = replace(integer.POLICY, table=_TABLE, floats=Floats.FALLBACK, result_type=_result_type)
U55 = _schemes(_POLICY)
U85 = _schemes(
    replace(_POLICY, table=[*_TABLE, _TRANSPOSED_CONV], prefers_one_scale=u85_interpolates)
)
