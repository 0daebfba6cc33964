"""Lowerings of matrix products and softmax."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import constant_bias, constant_weights, lowering, support_rule
from lowerdeck.c_folder import SCRATCH, Argument, Emitter, Pointer
from lowerdeck.c_folder.kernels import (
    Sizes,
    broadcast_parts,
)
from lowerdeck.ir import Node, TensorType, Value, ops
from lowerdeck_hifi import operators, rules, scratch
from lowerdeck_hifi.kernels import NULL
from lowerdeck_hifi.lowerings.movement import call_transpose
from lowerdeck_hifi.scratch import CHANNELS_LAST

_LINEAR_KERNELS = {
    torch.float32: "xa_nn_matmul_f32xf32_f32",
    torch.uint8: "xa_nn_matmul_asym8uxasym8u_asym8u",
    torch.int8: "xa_nn_matmul_v2_per_chan_sym8sxasym8s_asym8s",
    # The matching `matmul_v2` is in nnlib's header, but neither core's library exports it.
    torch.int16: "xa_nn_conv2d_pointwise_v2_per_chan_sym8sxsym16s",
}
_MATMUL_KERNELS = _LINEAR_KERNELS | {torch.int8: "xa_nn_matmul_asym8sxasym8s_asym8s"}
_BATCH_MATMUL_KERNELS = {
    torch.int8: "xa_nn_batch_matmul_asym8sxasym8s_asym8s",
    torch.int16: "xa_nn_batch_matmul_sym16sxsym16s_sym16s",
}

# For so few rows, HiFi 5's `batch_matmul` reads the second operand by columns, and copies nothing.
# It loads whole vectors, which may reach past that operand.
_MOST_ROWS_BY_COLUMNS = 12
_VECTOR_BYTES = 16
# At any other depth, the float `fully_connected` falls back to slower code than `matmul` has.
_FLOAT_DEPTH_MULTIPLE = 4

# A serial sum of floats is about as accurate as PyTorch's up to this many terms.
_LONGEST_SERIAL_SUM = 4096
_BLOCK_DEPTH = 512
_SOFTMAX_ROW_ALIGNMENT = 8


def _reads_columns(node: Node) -> bool:
    """Return whether nnlib's `batch_matmul` can read a product's second operand as it lies."""
    *_, rows, _ = node.output.type.max_shape
    has_kernel = node.op is operators.scaled_matmul and node.output.dtype in _BATCH_MATMUL_KERNELS
    return has_kernel and not node.attrs.transpose_b and rows <= _MOST_ROWS_BY_COLUMNS


@support_rule
def depth_is_last(node: Node) -> str | None:
    """The second operand has the summed axis last, or is computed at run time and has the first
    operand's batch shape. In that case it is a batch of matrices, or the first operand is signed
    integers with at most 12 rows.
    """
    left, right = (x.type.max_shape for x in node.inputs)
    is_like = left[:-2] == right[:-2] and 1 not in right[-2:] and not node.inputs[1].is_constant
    saves_a_copy = math.prod(right[:-2]) > 1 or _reads_columns(node)
    fits = node.attrs.transpose_b or (is_like and saves_a_copy)
    return None if fits else f"it is {right}"


def one_scale(node: Node) -> tuple[int, ...]:
    """Return the multiplier and the shift of a uint8 layer, which all its channels share."""
    return tuple(int(x.data[0]) for x in node.inputs[3:] if x.data is not None)


def _dense_layout(channels: int, depth: int, rows: int) -> tuple[int, ...]:
    """Return nnlib's sizes and strides for data [rows, depth] and weight [channels, depth]."""
    return channels, depth, depth, rows, depth, channels, 1


def _rows(node: Node) -> tuple[int, int]:
    *outer, length = node.inputs[0].type.max_shape
    return math.prod(outer), length


def _zero_bias(out: Emitter, channels: int, dtype: torch.dtype) -> Pointer:
    return out.constant(torch.zeros(channels, dtype=dtype), "zeros")


def _multiply_floats(
    out: Emitter, tensors: Sequence[Pointer], sizes: Sizes, loops: Sequence[int] = ()
) -> None:
    """Call nnlib's float `matmul`. `tensors` are the result, the weight, the data and the bias.

    `sizes` are the channels, the depth and the rows. nnlib adds its products one after another,
    which loses digits over a long depth. So a long depth is cut into blocks, whose results our own
    kernel sums pairwise.
    """
    (result, weight, data, bias), (channels, depth, rows) = tensors, sizes
    function, (_, _, *steps) = _LINEAR_KERNELS[torch.float32], _dense_layout(*sizes)
    batches, count = math.prod(loops), rows * channels

    def multiply(operands: Sequence[Pointer], length: int, loops: Sequence[int]) -> None:
        macs = math.prod(loops) * count * length
        out.call(function, *operands, channels, length, *steps, loops=loops, macs=macs)

    if depth <= _LONGEST_SERIAL_SUM:
        multiply(tensors, depth, loops)
        return
    # The last block may be shorter, and adds the bias.
    whole = (depth - 1) // _BLOCK_DEPTH
    parts = out.allocate(Value(TensorType(torch.float32, (batches, whole + 1, count))))
    parts = replace(parts, strides=tuple(stride * (whole + 1) for stride in result.strides))
    moves = [(parts, count), (weight, _BLOCK_DEPTH), (data, _BLOCK_DEPTH)]
    blocks = [
        replace(x, strides=(*x.strides[: len(loops)], step * x.dtype.itemsize)) for x, step in moves
    ]
    multiply([*blocks, _zero_bias(out, channels, torch.float32)], _BLOCK_DEPTH, (*loops, whole))
    multiply(
        [*(x.plus(whole * step) for x, step in moves), bias], depth - whole * _BLOCK_DEPTH, loops
    )
    out.call("ld_sum_f32", result, parts, batches, whole + 1, count)


def _has_vector_kernel(dtype: torch.dtype, depth: int) -> bool:
    """Return whether to call `fully_connected`. Its signed forms have no scale for each channel."""
    if dtype == torch.float32:
        return depth % _FLOAT_DEPTH_MULTIPLE == 0 and depth <= _LONGEST_SERIAL_SUM
    return dtype == torch.uint8


def _multiply_vector(out: Emitter, node: Node, tensors: Sequence[Pointer]) -> None:
    """Call nnlib's kernel for a layer of one row. `tensors` are as for `_multiply_floats`."""
    sizes = _rows(node)[1], node.output.type.max_elements
    if node.output.dtype == torch.float32:
        out.call("xa_nn_fully_connected_f32", *tensors, *sizes, macs=node.arithmetic)
        return
    in_zero, weight_zero, out_zero = node.attrs.zero_points
    scaling = (-in_zero, -weight_zero, *one_scale(node), out_zero)
    function = "xa_nn_fully_connected_asym8uxasym8u_asym8u"
    out.call(function, *tensors, *sizes, *scaling, macs=node.arithmetic)


def multiply_rows(out: Emitter, node: Node) -> None:
    """Lower a linear layer, or a 1x1 convolution, which is the same on channels-last data."""
    (x, weight, bias, *scales), (rows, depth) = node.inputs, _rows(node)
    result, channels = out.result(node), weight.type.max_shape[0]
    operands, layout = list(map(out.at, (weight, x, bias))), _dense_layout(channels, depth, rows)
    if rows == 1 and _has_vector_kernel(x.dtype, depth):
        _multiply_vector(out, node, [result, *operands])
        return
    if not scales:
        _multiply_floats(out, [result, *operands], (channels, depth, rows))
        return
    in_zero, weight_zero, out_zero = node.attrs.zero_points
    activation = node.attrs.low, node.attrs.high, NULL
    arguments: list[Argument]
    if x.dtype == torch.uint8:
        arguments = [*operands, *layout, -weight_zero, -in_zero, *one_scale(node), out_zero]
    elif x.dtype == torch.int8:
        arguments = [*operands, *layout, -in_zero, *map(out.at, scales), out_zero, *activation]
    else:
        pointers = [replace(each, drops_const=True) for each in (*operands, *map(out.at, scales))]
        arguments = [*pointers[:3], rows, 1, depth, channels, -in_zero, *pointers[3:], out_zero]
        arguments += [CHANNELS_LAST, *activation]
    out.call(_LINEAR_KERNELS[x.dtype], result, *arguments, macs=node.arithmetic)


linear = lowering(
    ops.linear,
    rules=[rules.floats, constant_weights, constant_bias],
    note="nnlib's `matmul`, or for one row its `fully_connected`.",
)(multiply_rows)

scaled_linear = lowering(
    operators.scaled_linear,
    note="nnlib's `matmul`, or in 16 bits its `conv2d_pointwise`. Scales are per channel, except "
    "in uint8, where one row takes `fully_connected`.",
)(multiply_rows)


def _multiply_matrices(
    out: Emitter, node: Node, tensors: Sequence[Pointer], rows: int, loops: Sequence[int]
) -> None:
    """Call the kernel for a `matmul` or `scaled_matmul` on one pair of matrices per loop step.

    `tensors` are the result, the second operand and the first. The second has its summed axis last,
    unless the kernel reads it by columns.
    """
    (result, weight, data), channels = tensors, node.output.type.max_shape[-1]
    depth = node.inputs[0].type.max_shape[-1]
    if node.op is ops.matmul:
        no_bias = _zero_bias(out, channels, torch.float32)
        _multiply_floats(out, [*tensors, no_bias], (channels, depth, rows), loops)
        return
    macs = math.prod(loops) * rows * channels * depth
    left_zero, right_zero, out_zero = node.attrs.zero_points
    quantization = (-right_zero, -left_zero, *node.attrs.scale, out_zero)
    arguments: list[Argument]
    if (by_columns := _reads_columns(node)) or result.dtype == torch.int16:
        weight = out.with_margin(weight, _VECTOR_BYTES * by_columns)
        weight_sides = (depth, channels) if by_columns else (channels, depth)
        shapes = [(1, 1, 1, *each) for each in ((rows, channels), weight_sides, (rows, depth))]
        function = _BATCH_MATMUL_KERNELS[result.dtype]
        memory = scratch.batch_matmul(shapes[1], shapes[2], by_columns, result.dtype)
        arguments = [result, shapes[0], weight, shapes[1], data, shapes[2], int(by_columns), 0]
        arguments += [*quantization, SCRATCH]
    else:
        function, memory = _MATMUL_KERNELS[result.dtype], None
        arguments = [result, weight, data, _zero_bias(out, channels, torch.int32)]
        arguments += [*_dense_layout(channels, depth, rows), *quantization]
    out.call(function, *arguments, loops=loops, scratch=memory, macs=macs)


def _transpose_and_multiply(out: Emitter, node: Node) -> None:
    """Lower a batched product by transposing one matrix of the second operand at a time.

    That saves a transposed copy of a whole attention cache.
    """
    (left, right), out_shape = node.inputs, node.output.type.max_shape
    sides, count = right.type.max_shape[-2:], math.prod(out_shape[:-2])
    whole = [out.result(node), out.at(right), out.at(left)]
    result, source, data = (
        replace(pointer, step_stride=x.type.max_bytes // count)
        for pointer, x in zip(whole, (node.output, right, left), strict=True)
    )
    with out.repeating(count, outer=whole):
        columns = out.allocate(Value(right.type.with_shape(sides)))
        call_transpose(out, columns, source, sides, (1, 0))
        _multiply_matrices(out, node, (result, columns, data), out_shape[-2], ())


def _multiply_batches(out: Emitter, node: Node) -> None:
    if not node.attrs.transpose_b and not _reads_columns(node):
        _transpose_and_multiply(out, node)
        return
    (left, right), rows = node.inputs, node.output.type.max_shape[-2]
    values = (node.output, right, left)
    out.result(node)
    loops, parts = broadcast_parts([x.type.max_shape[:-2] for x in values], rank=0)
    tensors = [
        out.at(x).moving(*(stride * math.prod(x.type.max_shape[-2:]) for stride in part.strides))
        for x, part in zip(values, parts, strict=True)
    ]
    # If all batches share the second matrix, they are only further rows of the first.
    if math.prod(right.type.max_shape[:-2]) == 1:
        rows, loops = rows * math.prod(loops), ()
    _multiply_matrices(out, node, tensors, rows, loops)


matmul = lowering(
    ops.matmul, rules=[rules.floats, depth_is_last], note="nnlib's `matmul`, for each batch."
)(_multiply_batches)

scaled_matmul = lowering(
    operators.scaled_matmul, rules=[depth_is_last], note="nnlib's `matmul` or `batch_matmul`."
)(_multiply_batches)


def _row_by_row(out: Emitter, node: Node) -> tuple[Pointer, Pointer]:
    length = _rows(node)[1]
    return out.result(node).moving(length), out.at(node.inputs[0]).moving(length)


@lowering(ops.softmax, rules=[rules.floats], note="nnlib, for each row.")
def softmax(out: Emitter, node: Node) -> None:
    (rows, length), (result, x) = _rows(node), _row_by_row(out, node)
    out.call("xa_nn_vec_softmax_f32_f32", result, x, length, loops=[rows])
    if length > _LONGEST_SERIAL_SUM:
        out.call("ld_divide_by_sum", result, length, loops=[rows])


@lowering(operators.int16_softmax, note="nnlib, for each row.")
def int16_softmax(out: Emitter, node: Node) -> None:
    (rows, length), scale = _rows(node), reversed(node.attrs.scale)
    out.call("xa_nn_vec_softmax_sym16s_16", *_row_by_row(out, node), *scale, length, loops=[rows])


@lowering(operators.scaled_softmax, note="nnlib, for each row.")
def scaled_softmax(out: Emitter, node: Node) -> None:
    (x,), (rows, length) = node.inputs, _rows(node)
    function, memory = "xa_nn_vec_softmax_asym8s_16", scratch.softmax(length)
    rest: tuple[Argument, ...] = (*node.attrs.parameters, length, SCRATCH)
    if rows == 1 or length % _SOFTMAX_ROW_ALIGNMENT == 0:
        out.call(function, *_row_by_row(out, node), *rest, loops=[rows], scratch=memory)
        return
    # HiFi 5 misreads a row that is not aligned, so each row is first copied to an aligned buffer.
    result, source = out.result(node), out.at(x)
    with out.repeating(rows, outer=[result, source]):
        row = out.allocate(Value(x.type.with_shape((length,))))
        out.copy(row, replace(source, step_stride=length), length)
        row_result = replace(result, step_stride=length * result.dtype.itemsize)
        out.call(function, row_result, row, *rest, scratch=memory)
