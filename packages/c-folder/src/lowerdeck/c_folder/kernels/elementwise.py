"""Lowerings of elementwise operators that kernel libraries lack, and of checks."""

import math

import torch

from lowerdeck.backend import lowering, support_rule
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels import operators, rules
from lowerdeck.c_folder.kernels.calls import (
    call_binary,
    call_flat,
    call_float_unary,
    call_typed_binary,
)
from lowerdeck.c_folder.kernels.rules import NOTE
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.ir import Node, ops
from lowerdeck.passes import uniform

_EXTREMES = (ops.minimum, ops.maximum)
_LARGEST_UNROLLED_EXPONENT = 4


@support_rule
def exact_gelu(node: Node) -> str | None:
    """The GELU is the exact one, not the tanh approximation."""
    return None if node.attrs.approximate == "none" else "it uses tanh"


unary = lowering(ops.exp, ops.erf, ops.rsqrt, rules=[rules.floats], note=NOTE)(call_float_unary)

gelu = lowering(ops.gelu, rules=[rules.floats, exact_gelu], note=NOTE)(call_float_unary)


def clamp_limits(node: Node) -> tuple[float, float]:
    """Return a clamp's lower and upper limit. If they cross, the upper one wins, as in PyTorch."""
    low, high = node.attrs.low, node.attrs.high
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return min(low, high), high


@lowering(ops.clamp, rules=[rules.floats], note=NOTE)
def clamp(out: Emitter, node: Node) -> None:
    call_flat(out, node, "ld_clamp_f32", *clamp_limits(node), may_overwrite=True)


@support_rule
def no_simpler_power(node: Node) -> str | None:
    """The exponent is not a constant ±0.5 or whole number from -4 to 4, for which roots and
    products are faster.
    """
    exponent = uniform(node.inputs[1])
    simple = (0.5, *range(_LARGEST_UNROLLED_EXPONENT + 1))
    return f"it is {exponent}" if exponent is not None and abs(exponent) in simple else None


power = lowering(ops.pow, rules=[rules.floats, no_simpler_power], note=NOTE)(call_typed_binary)

# A library's float minimum and maximum are often bare instructions, which may lose a NaN.
floats = lowering(
    ops.remainder, ops.floor_div, ops.prelu, *_EXTREMES, rules=[rules.floats], note=NOTE
)(call_typed_binary)

integers = lowering(
    *(ops.add, ops.sub, ops.mul, ops.pow, ops.remainder, ops.floor_div, *_EXTREMES),
    rules=[rules.integers],
    note=NOTE,
)(call_typed_binary)

comparisons = lowering(ops.less_equal, ops.less, ops.equal, ops.not_equal, note=NOTE)(
    call_typed_binary
)


@lowering(operators.c_function, note="Our own C, which for floats calls the C library.")
def c_function(out: Emitter, node: Node) -> None:
    name, dtype = node.attrs.name, node.output.dtype
    if not dtype.is_floating_point:
        call_binary(out, node, f"ld_{name}_{TYPE_CODES[dtype]}")
    elif len(node.inputs) == 1:
        call_flat(out, node, "ld_map_f32", f"{name}f", may_overwrite=True)
    else:
        call_binary(out, node, "ld_map_pairs_f32", f"{name}f")


@support_rule
def not_to_boolean(node: Node) -> str | None:
    """The result is not boolean."""
    return "it is" if node.output.dtype == torch.bool else None


@lowering(ops.cast, rules=[not_to_boolean], note=NOTE)
def cast(out: Emitter, node: Node) -> None:
    source, result = (TYPE_CODES[x.dtype] for x in (node.inputs[0], node.output))
    if source == result:
        out.bind(node.output, out.at(node.inputs[0]))
    else:
        call_flat(
            out, node, f"ld_truncate_{result}" if source == "f32" else f"ld_cast_{source}_{result}"
        )


@lowering(ops.check, note="Our own C. The run returns a status that identifies the message.")
def check(out: Emitter, node: Node) -> None:
    (condition,), status = node.inputs, out.check_status(node.attrs.message)
    if count := condition.type.max_elements:
        out.call("ld_require_all", out.at(condition), count, failure_status=status)


@lowering(ops.table, note="Our own C, so that every core gives the same bits.")
def table(out: Emitter, node: Node) -> None:
    x, entries = node.inputs
    call_flat(out, node, f"ld_table_{TYPE_CODES[x.dtype]}", out.at(entries), may_overwrite=True)


@lowering(ops.rescale, note=NOTE)
def rescale(out: Emitter, node: Node) -> None:
    (x, *scale), attrs = node.inputs, node.attrs
    numbers = (int(each.data) for each in scale if each.data is not None)
    function = f"ld_rescale_{TYPE_CODES[x.dtype]}_{TYPE_CODES[attrs.dtype]}"
    zero_points = attrs.input_zero_point, attrs.output_zero_point
    call_flat(out, node, function, *numbers, *zero_points, may_overwrite=x.dtype == attrs.dtype)


@lowering(ops.leading_zeros, note=NOTE)
def leading_zeros(out: Emitter, node: Node) -> None:
    call_flat(out, node, "ld_leading_zeros_i32", may_overwrite=True)


@lowering(ops.shift_left, ops.shift_right, ops.mul_shift, note=NOTE)
def shift(out: Emitter, node: Node) -> None:
    call_binary(out, node, f"ld_{node.op.name}_i32", *vars(node.attrs).values())
