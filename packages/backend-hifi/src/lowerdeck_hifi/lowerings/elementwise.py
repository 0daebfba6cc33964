"""Lowerings of elementwise operators on floats, booleans and unquantized integers."""

import torch

from lowerdeck.backend import data_is, lowering, support_rule
from lowerdeck.c_folder import Emitter, Pointer
from lowerdeck.c_folder.kernels import (
    Sizes,
    call_flat,
    call_typed_binary,
    clamp_limits,
    fitted_pointers,
    strides_of,
)
from lowerdeck.ir import Node, Value, ops
from lowerdeck.passes import is_rounded
from lowerdeck_hifi import rules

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


def fit_to_four_axes(
    out: Emitter, node: Node, may_overwrite: bool = True
) -> tuple[Sizes, list[tuple[Pointer, Sizes]]]:
    """Place a node's result, and fit its tensors to the four axes of nnlib's elementwise kernels.

    Return the loops around the call, and a pointer and a shape for the result and for each operand.
    """
    out.result(node, over=node.inputs if may_overwrite else ())
    return fitted_pointers(out, (node.output, *node.inputs), rank=4)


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


@lowering(ops.clamp, rules=[rules.floats_or_quantized, is_activation], note="nnlib.")
def clamp(out: Emitter, node: Node) -> None:
    (x,), limits = node.inputs, list(clamp_limits(node))
    if x.dtype != torch.float32:
        least, most = torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max
        limits = [int(min(max(limit, least), most)) for limit in limits]
    call_clamp(out, out.result(node, over=[x]), x, *limits)


def call_clamp(out: Emitter, result: Pointer, x: Value, low: float, high: float) -> None:
    function = f"xa_nn_vec_activation_min_max_{_CLAMP_TYPES.get(x.dtype, 'f32_f32')}"
    out.call(function, result, out.at(x), low, high, x.type.max_elements)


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


own_where = lowering(ops.where, rules=[choices_are_not_32_bits], note="Our own C.")(
    call_typed_binary
)
