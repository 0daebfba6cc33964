"""The integer operators that the NPUs support natively: TOSA's lowerings, with Vela's limits."""

from dataclasses import replace

import torch

from lowerdeck.backend import (
    DataRule,
    Lowering,
    SupportRule,
    constant_bias,
    constant_weights,
    data_is,
    lowering,
)
from lowerdeck.ir import Node, Op, ops
from lowerdeck_ethosu import rules
from lowerdeck_ethosu.emitter import NpuEmitter
from lowerdeck_ethosu.lowerings import reductions, resizing
from lowerdeck_tosa import api as tosa
from lowerdeck_tosa.api import TYPES, Operand, Type

_INT8_AND_INT16 = (torch.int8, torch.int16)
_INT32_AND_INT64 = (torch.int32, torch.int64)

int32_or_int64 = data_is(*_INT32_AND_INT64)
int8_or_int16 = data_is(*_INT8_AND_INT16)


def tosa_lowering(op: Op) -> Lowering:
    return next(entry for entry in tosa.LOWERINGS if op in entry.ops)


def _as_tosa(op: Op, *extra_rules: SupportRule) -> Lowering:
    """Return TOSA's lowering of an operator, with extra rules.

    An extra rule on the data's type replaces TOSA's, which would also list float types.
    """
    entry = tosa_lowering(op)
    replaced = DataRule if any(isinstance(rule, DataRule) for rule in extra_rules) else ()
    kept = [rule for rule in entry.rules if not isinstance(rule, replaced)]
    return replace(entry, ops=(op,), rules=[*extra_rules, *kept])


def _operands(out: NpuEmitter, node: Node) -> list[Operand]:
    """Return a binary operator's operands, storing a constant in the other's 8 or 16 bits.

    Vela fuses the widening of one operand only if the other is widened from the same type.
    """
    x, other = node.inputs
    widening, data = x.made_by(ops.rescale), other.data
    dtype = widening.inputs[0].dtype if widening else None
    if data is None or dtype not in _INT8_AND_INT16 or not data.to(dtype).int().equal(data):
        return [x, other]
    return [x, out.converted(out.constant(data, TYPES[dtype]), Type.INT32)]


@lowering(ops.mul, rules=[int32_or_int64])
def mul(out: NpuEmitter, node: Node) -> None:
    out.bind(node.output, out.elementwise("MUL", *_operands(out, node)))


@lowering(ops.add, rules=[int32_or_int64])
def add(out: NpuEmitter, node: Node) -> None:
    out.bind(node.output, out.elementwise("ADD", *_operands(out, node)))


def _for_any_rank(op: Op, *extra_rules: SupportRule) -> Lowering:
    entry = _as_tosa(op, *extra_rules)
    return replace(entry, exempt_from=[*entry.exempt_from, rules.few_axes])


def _for_any_int64(op: Op) -> Lowering:
    entry = _for_any_rank(op)
    return replace(entry, exempt_from=[*entry.exempt_from, rules.int64_fits])


_SHARED = [
    *map(_for_any_int64, (ops.high_word, ops.join_words)),
    *map(_for_any_rank, (ops.reshape, ops.reinterpret)),
    *map(_as_tosa, (ops.slice, ops.concat, ops.pad, ops.iota, ops.rescale, ops.table)),
    *map(_as_tosa, (ops.leading_zeros, ops.shift_left, ops.shift_right)),
    *(_as_tosa(op, int32_or_int64) for op in (ops.abs, ops.neg, ops.sub, ops.maximum, ops.minimum)),
    add,
    mul,
    resizing.repeat_pixels,
    reductions.sums(int32_or_int64),
    _as_tosa(ops.broadcast, rules.few_repeats),
    _as_tosa(ops.mul_shift, rules.shift_fits),
    _as_tosa(ops.clamp, int8_or_int16),
    _as_tosa(ops.max_pool, int8_or_int16, rules.strides_fit),
    _as_tosa(
        ops.integer_conv,
        constant_weights,
        constant_bias,
        rules.strides_fit,
        rules.padding_fits,
        rules.channels_fit,
    ),
]

U55 = [
    *_SHARED,
    _for_any_rank(ops.transpose, rules.axes_fit),
    # No `amin`: Vela builds it from a maximum, and wrongly fuses the next operator into it.
    replace(reductions.extremes(int8_or_int16), ops=(ops.amax,)),
    _as_tosa(ops.argmax, data_is(torch.int8), rules.shallow_last_axis, reductions.one_long_axis),
    _as_tosa(ops.integer_matmul, data_is(torch.int8)),
]

U85 = [
    *_SHARED,
    *map(_for_any_rank, (ops.transpose, ops.put)),
    _for_any_rank(ops.take, rules.few_indices),
    *map(_as_tosa, (ops.where, ops.floor_div, ops.remainder, ops.integer_matmul)),
    *map(_as_tosa, (ops.logical_and, ops.logical_or, ops.logical_not, ops.not_equal)),
    *(_as_tosa(op, int32_or_int64) for op in (ops.equal, ops.less, ops.less_equal)),
    reductions.extremes(data_is(*_INT8_AND_INT16, *_INT32_AND_INT64, torch.bool)),
    reductions.argmax_along_width(int8_or_int16, rules.depth_fits),
    _as_tosa(ops.integer_resize),
    _as_tosa(ops.integer_conv_transpose, constant_weights, constant_bias),
]
