"""Lowerings of elementwise operators on quantized data, with nnlib's kernels."""

import torch

from lowerdeck.backend import lowering
from lowerdeck.c_folder import Argument, Emitter
from lowerdeck.ir import Node, ops
from lowerdeck.passes.integer import quant_of
from lowerdeck_hifi import operators, rules
from lowerdeck_hifi.lowerings.elementwise import fit_to_four_axes

ASYMMETRIC = {torch.int8: "asym8s", torch.uint8: "asym8u", torch.int16: "asym16s"}
"""nnlib's names for quantized types."""


def _convert(out: Emitter, node: Node, function: str, *parameters: Argument) -> None:
    (x,) = node.inputs
    out.call(f"xa_nn_elm_{function}", out.result(node), out.at(x), *parameters, x.type.max_elements)


@lowering(operators.quantize_floats, note="nnlib.")
def quantize(out: Emitter, node: Node) -> None:
    function = f"quantize_f32_{ASYMMETRIC[node.output.dtype]}"
    _convert(out, node, function, node.attrs.scale, node.attrs.zero_point)


@lowering(ops.dequantize, rules=[rules.floats_or_quantized], note="nnlib.")
def dequantize(out: Emitter, node: Node) -> None:
    quant = quant_of(node.inputs[0])
    _convert(out, node, f"dequantize_{ASYMMETRIC[quant.dtype]}_f32", quant.zero_point, quant.scale)


@lowering(operators.requantize, note="nnlib.")
def requantize(out: Emitter, node: Node) -> None:
    function = f"requantize_{ASYMMETRIC[node.inputs[0].dtype]}_{ASYMMETRIC[node.output.dtype]}"
    _convert(out, node, function, *node.attrs.zero_points, *reversed(node.attrs.scale))


@lowering(operators.scaled_add, note="nnlib.")
def add(out: Emitter, node: Node) -> None:
    attrs, type = node.attrs, ASYMMETRIC[node.output.dtype]
    loops, (result, *terms) = fit_to_four_axes(out, node)
    arguments: list[Argument] = [*result, attrs.zero_points[2], *reversed(attrs.scales[2])]
    arguments += [attrs.low, attrs.high]
    for term, zero, scale in zip(terms, attrs.zero_points, attrs.scales, strict=False):
        arguments += [*term, -zero, *reversed(scale)]
    function = f"xa_nn_elm_{'add' if attrs.sign > 0 else 'sub'}_broadcast_4D_{type}x{type}_{type}"
    out.call(function, *arguments, operators.ADDITION_SHIFTS[node.output.dtype], loops=loops)


@lowering(operators.scaled_mul, note="nnlib.")
def mul(out: Emitter, node: Node) -> None:
    loops, (result, left, right) = fit_to_four_axes(out, node)
    scaling = (*reversed(node.attrs.scale), node.attrs.low, node.attrs.high)
    left_zero, right_zero, out_zero = node.attrs.zero_points
    arguments: tuple[Argument, ...]
    if node.output.dtype == torch.int16:
        type, arguments = "sym16s", (*result, *scaling, *left, *right)
    else:
        type = "asym8s"
        arguments = (*result, out_zero, *scaling, *left, -left_zero, *right, -right_zero)
    out.call(f"xa_nn_elm_mul_broadcast_4D_{type}x{type}_{type}", *arguments, loops=loops)


@lowering(operators.int16_sigmoid, operators.int16_tanh, note="nnlib.")
def curve(out: Emitter, node: Node) -> None:
    (x,), name = node.inputs, node.op.name.removeprefix("int16_")
    # A multiplier of 0 tells the kernel that the input's scale is a power of two.
    arguments = (out.result(node), out.at(x), 0, node.attrs.shift, x.type.max_elements)
    out.call(f"xa_nn_vec_{name}_sym16s_sym16s", *arguments)


@lowering(operators.update_cell, note="nnlib's `lstm_cell_state_update`, in place.")
def update_cell(out: Emitter, node: Node) -> None:
    cell, *gates = node.inputs
    result = out.copy(out.result(node, over=[cell]), out.at(cell), cell.type.max_bytes)
    no_clipping, count = 0, cell.type.max_elements
    arguments: list[Argument] = [result, *map(out.at, gates), -15, node.attrs.shift]
    out.call("xa_nn_lstm_cell_state_update_16", *arguments, no_clipping, count)
