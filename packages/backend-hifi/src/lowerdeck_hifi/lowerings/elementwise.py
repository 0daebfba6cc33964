"""Lowerings of elementwise operators on floats, booleans and unquantized integers."""

import math
from collections.abc import Sequence

import torch

from lowerdeck.backend import data_is, lowering, support_rule
from lowerdeck.c_folder import Argument, Emitter, Pointer
from lowerdeck.ir import Node, Value, ops
from lowerdeck.passes import is_rounded, uniform
from lowerdeck_hifi import operators, rules
from lowerdeck_hifi.axes import Sizes, broadcast_parts, strides_of
from lowerdeck_hifi.kernels import TYPE_CODES

_UNARY = {
    ops.abs: "elm_abs",
    ops.neg: "elm_neg",
    ops.sqrt: "elm_sqrt",
    ops.log: "elm_logn",
    ops.sin: "elm_sine",
    ops.cos: "elm_cosine",
    ops.floor: "elm_floor",
    ops.ceil: "elm_ceil",
    ops.round: "elm_round",
    ops.sigmoid: "vec_sigmoid",
    ops.tanh: "vec_tanh",
}
# These kernels make several passes, and forbid their result to overlap their operand.
_NEVER_IN_PLACE = (ops.log, ops.sin, ops.cos, ops.sigmoid, ops.tanh)
_BINARY = {ops.add: "add", ops.sub: "sub", ops.mul: "mul", ops.div: "div"}
_EXTREMES = {ops.minimum: "min", ops.maximum: "max"}
# nnlib's code for each kind of comparison.
_COMPARISONS = {ops.less_equal: 2, ops.less: 3, ops.equal: 4, ops.not_equal: 5}
_LOGIC = {
    ops.logical_and: "logicaland_boolxbool",
    ops.logical_or: "logicalor_boolxbool",
    ops.logical_not: "logicalnot_bool",
}
_CLAMP_TYPES = {torch.int8: "8_8", torch.uint8: "asym8u_asym8u", torch.int16: "16_16"}
_LARGEST_UNROLLED_EXPONENT = 4
_OWN = "Our own C."


def fit_to_four_axes(
    out: Emitter, node: Node, may_overwrite: bool = True
) -> tuple[Sizes, list[tuple[Pointer, Sizes]]]:
    """Place a node's result, and fit its tensors to the four axes of nnlib's elementwise kernels.

    Return the loops around the call, and a pointer and a shape for the result and for each operand.
    """
    out.result(node, over=node.inputs if may_overwrite else ())
    return _fitted_pointers(out, (node.output, *node.inputs), rank=4)


def _fitted_pointers(
    out: Emitter, values: Sequence[Value], rank: int
) -> tuple[Sizes, list[tuple[Pointer, Sizes]]]:
    loops, parts = broadcast_parts([x.type.max_shape for x in values], rank)
    pairs = zip(values, parts, strict=True)
    return loops, [(out.at(x).moving(*part.strides), part.shape) for x, part in pairs]


def call_own_binary(out: Emitter, node: Node, function: str, *rest: Argument) -> None:
    """Call one of our own binary kernels, which take one axis and a step of 1 or 0 per operand."""
    out.result(node, over=[x for x in node.inputs if x.dtype == node.output.dtype])
    loops, ((result, shape), *operands) = _fitted_pointers(out, (node.output, *node.inputs), rank=1)
    stepped = (each for x, part in operands for each in (x, int(part == shape)))
    out.call(function, result, *stepped, *shape, *rest, loops=loops)


def call_flat(
    out: Emitter, node: Node, function: str, *rest: Argument, may_overwrite: bool = False
) -> None:
    """Call a kernel that takes its result, one operand and a count."""
    result = out.result(node, over=node.inputs[:1] if may_overwrite else ())
    out.call(function, result, out.at(node.inputs[0]), node.output.type.max_elements, *rest)


@support_rule
def same_shapes(node: Node) -> str | None:
    """The operands have the result's shape."""
    return next((f"one is {x.type}" for x in node.inputs if x.shape != node.output.shape), None)


@support_rule
def may_be_approximate(node: Node) -> str | None:
    """The result, which nnlib only approximates, is not rounded or compared afterwards."""
    return "it is" if is_rounded(node.output) else None


@lowering(*_UNARY, rules=[rules.floats], note="nnlib.")
def unary(out: Emitter, node: Node) -> None:
    may_overwrite = node.op not in _NEVER_IN_PLACE
    call_flat(out, node, f"xa_nn_{_UNARY[node.op]}_f32_f32", may_overwrite=may_overwrite)


@lowering(ops.rsqrt, rules=[rules.floats, may_be_approximate], note="nnlib.")
def rsqrt(out: Emitter, node: Node) -> None:
    call_flat(out, node, "xa_nn_elm_rsqrt_f32_f32", may_overwrite=True)


@support_rule
def exact_gelu(node: Node) -> str | None:
    """The GELU is the exact one, not the tanh approximation."""
    return None if node.attrs.approximate == "none" else "it uses tanh"


def _lower_own_unary(out: Emitter, node: Node) -> None:
    call_flat(out, node, f"ld_{node.op.name}_f32", may_overwrite=True)


own_unary = lowering(ops.exp, ops.erf, ops.rsqrt, rules=[rules.floats], note=_OWN)(_lower_own_unary)

gelu = lowering(ops.gelu, rules=[rules.floats, exact_gelu], note=_OWN)(_lower_own_unary)


def _follows_layer(x: Value, steps: int = 3) -> bool:
    """Return whether a value is a layer's result, or is a few sums, pools or reshapes from one."""
    if x.made_by(ops.conv, ops.linear, ops.matmul):
        return True
    node = x.made_by(ops.add, ops.mul, ops.max_pool, ops.avg_pool, ops.reshape, ops.transpose)
    return bool(node and steps and any(_follows_layer(each, steps - 1) for each in node.inputs))


@support_rule
def is_activation(node: Node) -> str | None:
    """In float, the clamp is a layer's activation, where nnlib is allowed to lose a NaN."""
    (x,) = node.inputs
    fits = x.dtype != torch.float32 or (x.only_user and _follows_layer(x))
    return None if fits else "its operand is not a layer's result, or is read elsewhere too"


def _limits(node: Node) -> tuple[float, float]:
    """Return a clamp's lower and upper limit. If they cross, the upper one wins, as in PyTorch."""
    low, high = node.attrs.low, node.attrs.high
    low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    return min(low, high), high


@lowering(ops.clamp, rules=[rules.floats_or_quantized, is_activation], note="nnlib.")
def clamp(out: Emitter, node: Node) -> None:
    (x,), limits = node.inputs, list(_limits(node))
    if x.dtype != torch.float32:
        least, most = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        limits = [int(min(max(limit, least), most)) for limit in limits]
    function = f"xa_nn_vec_activation_min_max_{_CLAMP_TYPES.get(x.dtype, 'f32_f32')}"
    out.call(function, out.result(node, over=[x]), out.at(x), *limits, x.type.max_elements)


@lowering(ops.clamp, rules=[rules.floats], note=_OWN)
def own_clamp(out: Emitter, node: Node) -> None:
    call_flat(out, node, "ld_clamp_f32", *_limits(node), may_overwrite=True)


@lowering(*_BINARY, rules=[rules.floats], note="nnlib.")
def binary(out: Emitter, node: Node) -> None:
    name = _BINARY[node.op]
    loops, tensors = fit_to_four_axes(out, node)
    if same_shapes.check(node):
        function = f"xa_nn_elm_{name}_broadcast_4D_f32xf32_f32"
        out.call(function, *(x for pair in tensors for x in pair), loops=loops)
    else:
        count = node.output.type.max_elements
        out.call(f"xa_nn_elm_{name}_f32xf32_f32", *(x for x, _ in tensors), count)


@lowering(*_EXTREMES, rules=[data_is(torch.int8, torch.bool)], note="nnlib.")
def int8_extreme(out: Emitter, node: Node) -> None:
    loops, (result, *operands) = fit_to_four_axes(out, node, may_overwrite=False)
    strided = (each for x, shape in operands for each in (x, strides_of(shape)))
    out.call(f"xa_nn_elm_{_EXTREMES[node.op]}_4D_Bcast_8x8_8", *result, *strided, loops=loops)


@support_rule
def safe_from_special_values(node: Node) -> str | None:
    """The comparison is `less`, or one operand is a finite constant, with no zeros in it for
    `equal` and `not_equal`.
    """
    # On HiFi 4, equality compares bits, which is wrong for two NaNs and for 0 and -0. The last
    # element of `less_equal` is found by subtracting, which is wrong for two infinities.
    finite = [x.data for x in node.inputs if x.data is not None and x.data.isfinite().all()]
    is_safe = node.op is ops.less or any(node.op is ops.less_equal or x.all() for x in finite)
    return None if is_safe else "neither operand is such a constant"


@lowering(*_COMPARISONS, rules=[rules.floats, safe_from_special_values], note="nnlib.")
def compare(out: Emitter, node: Node) -> None:
    loops, tensors = fit_to_four_axes(out, node)
    function = "xa_nn_elm_compare_broadcast_4D_f32xf32_f32"
    out.call(function, *(x for pair in tensors for x in pair), _COMPARISONS[node.op], loops=loops)


@lowering(*_LOGIC, rules=[rules.booleans, same_shapes], note="nnlib.")
def logic(out: Emitter, node: Node) -> None:
    function, count = f"xa_nn_elm_{_LOGIC[node.op]}_bool", node.output.type.max_elements
    out.call(function, out.result(node), *map(out.at, node.inputs), count)


@support_rule
def choices_are_32_bits(node: Node) -> str | None:
    """The two tensors to choose from are float32 or int32."""
    return None if node.output.dtype.itemsize == 4 else f"they are {node.output.type}"


@support_rule
def choices_are_not_32_bits(node: Node) -> str | None:
    """The two tensors to choose from are neither float32 nor int32."""
    return None if choices_are_32_bits.check(node) else f"they are {node.output.type}"


@support_rule
def only_choices_broadcast(node: Node) -> str | None:
    """The condition has the result's shape, as do the other two operands broadcast together."""
    condition, *choices = (x.type.max_shape for x in node.inputs)
    fits = condition == tuple(map(max, *choices)) == node.output.type.max_shape
    return None if fits else f"they are {condition}, {choices[0]} and {choices[1]}"


@lowering(ops.where, rules=[choices_are_32_bits, only_choices_broadcast], note="nnlib.")
def select(out: Emitter, node: Node) -> None:
    loops, (result, (condition, shape), *choices) = fit_to_four_axes(out, node)
    words = (each for x, part in (result, *choices) for each in (x.cast(torch.int32), part))
    function = "xa_nn_elm_select_broadcast_4D_32x32_32"
    out.call(function, *words, condition.cast(torch.uint8), shape, loops=loops)


@support_rule
def no_simpler_power(node: Node) -> str | None:
    """The exponent is not a constant ±0.5 or whole number from -4 to 4, for which roots and
    products are faster.
    """
    exponent = uniform(node.inputs[1])
    simple = (0.5, *range(_LARGEST_UNROLLED_EXPONENT + 1))
    return f"it is {exponent}" if exponent is not None and abs(exponent) in simple else None


def _lower_own_binary(out: Emitter, node: Node) -> None:
    call_own_binary(out, node, f"ld_{node.op.name}_{TYPE_CODES[node.inputs[-1].dtype]}")


own_where = lowering(ops.where, rules=[choices_are_not_32_bits], note=_OWN)(_lower_own_binary)

own_power = lowering(ops.pow, rules=[rules.floats, no_simpler_power], note=_OWN)(_lower_own_binary)

# nnlib's float minimum and maximum are bare instructions, which may lose a NaN.
own_floats = lowering(
    ops.remainder, ops.floor_div, ops.prelu, *_EXTREMES, rules=[rules.floats], note=_OWN
)(_lower_own_binary)

own_integers = lowering(
    *(ops.add, ops.sub, ops.mul, ops.pow, ops.remainder, ops.floor_div, *_EXTREMES),
    rules=[rules.integers],
    note=_OWN,
)(_lower_own_binary)

own_comparisons = lowering(*_COMPARISONS, note=_OWN)(_lower_own_binary)


@lowering(operators.c_function, note="Our own C, which for floats calls the C library.")
def c_function(out: Emitter, node: Node) -> None:
    name, dtype = node.attrs.name, node.output.dtype
    if not dtype.is_floating_point:
        call_own_binary(out, node, f"ld_{name}_{TYPE_CODES[dtype]}")
    elif len(node.inputs) == 1:
        call_flat(out, node, "ld_map_f32", f"{name}f", may_overwrite=True)
    else:
        call_own_binary(out, node, "ld_map_pairs_f32", f"{name}f")


@support_rule
def not_to_boolean(node: Node) -> str | None:
    """The result is not boolean."""
    return "it is" if node.output.dtype == torch.bool else None


@lowering(ops.cast, rules=[not_to_boolean], note=_OWN)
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
