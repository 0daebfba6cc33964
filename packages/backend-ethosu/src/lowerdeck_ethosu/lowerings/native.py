"""The integer operators that the NPUs have: TOSA's lowerings, under Vela's limits."""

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
from lowerdeck_ethosu.lowerings import reductions
from lowerdeck_tosa import api as tosa
from lowerdeck_tosa.api import TYPES, Operand, Type

_NARROW = (torch.int8, torch.int16)
_WIDE = (torch.int32, torch.int64)

wide = data_is(*_WIDE)
narrow = data_is(*_NARROW)


def tosa_lowering(op: Op) -> Lowering:
    return next(entry for entry in tosa.LOWERINGS if op in entry.ops)


def _as_tosa(op: Op, *further: SupportRule) -> Lowering:
    """A rule on the data's type takes the place of TOSA's, which would name floats too."""
    entry = tosa_lowering(op)
    replaced = DataRule if any(isinstance(rule, DataRule) for rule in further) else ()
    kept = [rule for rule in entry.rules if not isinstance(rule, replaced)]
    return replace(entry, ops=(op,), rules=[*further, *kept])


def _operands(out: NpuEmitter, node: Node) -> list[Operand]:
    """Vela fuses the widening of one operand only if the other is as narrow, even a constant."""
    x, other = node.inputs
    widening, data = x.made_by(ops.rescale), other.data
    dtype = widening.inputs[0].dtype if widening else None
    if data is None or dtype not in _NARROW or not data.to(dtype).int().equal(data):
        return [x, other]
    return [x, out.converted(out.constant(data, TYPES[dtype]), Type.INT32)]


@lowering(ops.mul, rules=[wide])
def mul(out: NpuEmitter, node: Node) -> None:
    out.bind(node.output, out.elementwise("MUL", *_operands(out, node)))


@lowering(ops.add, rules=[wide])
def add(out: NpuEmitter, node: Node) -> None:
    out.bind(node.output, out.elementwise("ADD", *_operands(out, node)))


def _of_any_rank(op: Op, *further: SupportRule) -> Lowering:
    entry = _as_tosa(op, *further)
    return replace(entry, exempt_from=[*entry.exempt_from, rules.few_axes])


def _of_any_range(op: Op) -> Lowering:
    entry = _of_any_rank(op)
    return replace(entry, exempt_from=[*entry.exempt_from, rules.int64_fits])


_SHARED = [
    *map(_of_any_range, (ops.high_word, ops.join_words)),
    *map(_of_any_rank, (ops.reshape, ops.reinterpret)),
    *map(_as_tosa, (ops.slice, ops.concat, ops.pad, ops.iota, ops.rescale, ops.table)),
    *map(_as_tosa, (ops.leading_zeros, ops.shift_left, ops.shift_right)),
    *(_as_tosa(op, wide) for op in (ops.abs, ops.neg, ops.sub, ops.maximum, ops.minimum)),
    add,
    mul,
    reductions.sums(wide),
    _as_tosa(ops.broadcast, rules.few_repeats),
    _as_tosa(ops.mul_shift, rules.shift_fits),
    _as_tosa(ops.clamp, narrow),
    _as_tosa(ops.max_pool, narrow, rules.strides_fit),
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
    _of_any_rank(ops.transpose, rules.axes_fit),
    # Vela builds a minimum from a maximum here, and merges what follows into it wrongly.
    replace(reductions.extremes(narrow), ops=(ops.amax,)),
    _as_tosa(ops.argmax, data_is(torch.int8), rules.shallow_last_axis, reductions.one_long_axis),
    _as_tosa(ops.integer_matmul, data_is(torch.int8)),
]

U85 = [
    *_SHARED,
    *map(_of_any_rank, (ops.transpose, ops.take, ops.put)),
    *map(_as_tosa, (ops.where, ops.floor_div, ops.remainder, ops.integer_matmul)),
    *map(_as_tosa, (ops.logical_and, ops.logical_or, ops.logical_not, ops.not_equal)),
    *(_as_tosa(op, wide) for op in (ops.equal, ops.less, ops.less_equal)),
    reductions.extremes(data_is(*_NARROW, *_WIDE, torch.bool)),
    reductions.argmax_along_width(narrow, rules.depth_fits),
    _as_tosa(ops.integer_conv_transpose, constant_weights, constant_bias),
]
