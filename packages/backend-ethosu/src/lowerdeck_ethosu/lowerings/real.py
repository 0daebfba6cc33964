"""The operators on real numbers that have an integer form, once they are quantized.

None of these is ever emitted, as the pass `integers` rewrites them. Their rules decide, while the
model is still in float, what is decomposed and what is quantized, and explain what stays float.
"""

from collections.abc import Callable, Sequence

import torch

from lowerdeck.backend import (
    DataRule,
    Lowering,
    LoweringTable,
    SupportRule,
    constant_bias,
    constant_weights,
    support_rule,
)
from lowerdeck.ir import Node, Op, Trait, dtype_name, ops
from lowerdeck_ethosu import rules
from lowerdeck_ethosu.lowerings.native import tosa_lowering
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


def _geometry(integer_op: Op) -> list[SupportRule]:
    every = tosa_lowering(integer_op).rules
    return [rule for rule in every if not isinstance(rule, DataRule)]


def _never_emitted(out: object, node: Node) -> None:
    raise AssertionError(f"{node} was left quantized")


def _entry(operators: Sequence[Op], limits: Sequence[SupportRule] = (), note: str = "") -> Lowering:
    def is_quantized(node: Node) -> str | None:
        values = *node.inputs, *node.outputs
        # A node that breaks a limit is in float because of that, so this would only mislead.
        if any(x.quant for x in values) or any(rule.check(node) for rule in limits):
            return None
        return f"it is {dtype_name(node.inputs[-1].dtype)}"

    quantized = SupportRule("The data is quantized.", is_quantized)
    exempt_from = [rules.no_floats, tosa.not_quantized, rules.few_axes]
    return Lowering(tuple(operators), _never_emitted, [quantized, *limits], exempt_from, note)


@support_rule
def planar(node: Node) -> str | None:
    """It is two-dimensional, and has one group or one for each input channel."""
    x, groups = node.inputs[0], node.attrs.groups
    if x.rank != 4:
        return f"it is {x.rank - 2}-dimensional"
    return None if groups in (1, x.shape[-1]) else f"it has {groups} groups"


@support_rule
def whole_or_strides_fit(node: Node) -> str | None:
    """Strides are at most 3, unless one window covers the input."""
    return None if rules.covers_input(node) else rules.strides_fit.check(node)


_POOL_RULES = _geometry(ops.max_pool)

SHARED = [
    _entry((*_ARITHMETIC, *_COMPARISONS, *_REDUCTIONS, *_NORMS)),
    _entry((ops.cast, ops.clamp, ops.fake_quantize, ops.resize_bilinear)),
    _entry(_FUNCTIONS, [rules.one_variable], "A chain of these is one `table`."),
    _entry([ops.linear], [constant_weights, constant_bias]),
    _entry(
        [ops.conv],
        [constant_weights, constant_bias, planar, rules.strides_fit_or_plain, rules.channels_fit],
    ),
    _entry([ops.matmul], [rules.one_batch_axis]),
    _entry([ops.max_pool], _POOL_RULES),
    _entry([ops.avg_pool], [*_POOL_RULES, whole_or_strides_fit]),
]

TRANSPOSED_CONV = _entry(
    [ops.conv_transpose], [constant_weights, constant_bias, *_geometry(ops.integer_conv_transpose)]
)


def quantizable(entries: Sequence[Lowering]) -> Callable[[Node], bool]:
    """Whether these entries would take a float node, were it quantized."""
    table = LoweringTable(
        tosa.RULES, (Lowering(each.ops, each.emit, each.rules[1:]) for each in entries)
    )

    def test(node: Node) -> bool:
        values = *node.inputs, *node.outputs
        if {x.dtype for x in values if x.dtype.is_floating_point} != {torch.float32}:
            return False
        # Integers that the NPU cannot move, the CPU can.
        if Trait.MOVEMENT in node.op.traits:
            return all(x.type.is_static for x in values)
        return table.find(node) is not None

    return test
