"""Reductions and running sums."""

from collections.abc import Sequence

import torch

from lowerdeck.backend import quantized_sum_is_static, support_rule
from lowerdeck.ir import Node, TensorType, ops, with_size
from lowerdeck.tflite import schema
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.table import FLOAT, INTEGERS, REAL_8, REAL_16, Data, builtin
from lowerdeck.tflite.lowerings.widths import emit_in_int16, has_mixed_widths
from lowerdeck.tflite.rules import gain_below

_MOST_TERMS = 256


@support_rule
def quantized_sum_fits(node: Node) -> str | None:
    """A sum of quantized data fits in 32 bits."""
    if not node.output.quant:
        return None
    terms = node.arithmetic // node.output.type.max_elements
    bits = 8 * max(node.inputs[0].dtype.itemsize, node.output.dtype.itemsize)
    return None if terms < 1 << 30 - bits else f"it has {terms} terms"


_SUM_RULES = [quantized_sum_fits, gain_below(128), quantized_sum_is_static]


def emit_reduction(out: Emitter, name: str, node: Node, axes: Sequence[int]) -> None:
    """Compute a node as a reduction of its one operand, which keeps the reduced axes."""
    if has_mixed_widths(node):
        emit_in_int16(out, name, node, out.constant(list(axes)), keep_rank=True)
    else:
        out.emit(name, node, [out.tensor(node.inputs[0]), out.constant(list(axes))], keep_rank=True)


@builtin(ops.mean, litert=REAL_8, micro=REAL_16, rules=_SUM_RULES)
def mean(out: Emitter, node: Node) -> None:
    emit_reduction(out, "MEAN", node, node.attrs.axes)


@builtin(ops.sum, litert=REAL_8 | INTEGERS, micro=REAL_16, rules=_SUM_RULES)
def sum_(out: Emitter, node: Node) -> None:
    emit_reduction(out, "SUM", node, node.attrs.axes)


@builtin(ops.amax, ops.amin, litert=REAL_8 | INTEGERS, micro=REAL_8)
def extreme(out: Emitter, node: Node) -> None:
    name = "REDUCE_MAX" if node.op is ops.amax else "REDUCE_MIN"
    emit_reduction(out, name, node, node.attrs.axes)


@builtin(ops.amax, ops.amin, litert=Data.BOOL, micro=Data.BOOL)
def any_or_all(out: Emitter, node: Node) -> None:
    if node.op is ops.amin or not out.runtime.is_micro:
        name = "REDUCE_ALL" if node.op is ops.amin else "REDUCE_ANY"
        emit_reduction(out, name, node, node.attrs.axes)
        return
    negated = out.elementwise("LOGICAL_NOT", out.tensor(node.inputs[0]))
    operands = [negated, out.constant(list(node.attrs.axes))]
    none = out.apply("REDUCE_ALL", operands, node.output.type, keep_rank=True)
    out.emit("LOGICAL_NOT", node, [none])


@builtin(ops.argmax, ops.argmin, litert=REAL_8 | Data.INT32, micro=REAL_8)
def extreme_position(out: Emitter, node: Node) -> None:
    (x,), (axis,) = node.inputs, node.attrs.axes
    type = out.runtime.stored(TensorType(torch.int64, with_size(x.shape, axis)))
    name = "ARG_MAX" if node.op is ops.argmax else "ARG_MIN"
    operands = [out.tensor(x), out.constant([axis])]
    positions = out.apply(name, operands, type, output_type=schema.TYPES[type.dtype])
    out.bind(node.output, out.reshape(positions, node.output.shape))


@support_rule
def short_float_sums(node: Node) -> str | None:
    """A running sum of floats, on a static shape, has at most 256 terms."""
    length = node.output.type.max_shape[node.attrs.axis]
    is_static_float = node.output.dtype == torch.float32 and node.output.type.is_static
    return f"it has {length}" if is_static_float and length > _MOST_TERMS else None


@builtin(ops.cumsum, litert=FLOAT | INTEGERS, micro=FLOAT, rules=[short_float_sums])
def cumsum(out: Emitter, node: Node) -> None:
    out.emit("CUMSUM", node, [out.tensor(node.inputs[0]), out.constant(node.attrs.axis)])
