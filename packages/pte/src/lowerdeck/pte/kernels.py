"""Lowerings from the IR to the kernels that the stock ExecuTorch runtime registers."""

import math

import torch

from lowerdeck.backend import data_is, lowering
from lowerdeck.ir import Node, TensorType, Value, dims, ops, with_size
from lowerdeck.pte.emitter import KernelEmitter, TypedList
from lowerdeck.pte.kernel_rules import (
    floating_point,
    not_boolean,
    not_half,
    not_quantized,
    one_scale,
)
from lowerdeck.pte.plan import TensorSlot

_LONGEST_FLOAT32_CUMSUM = 16

# Kernels that take exactly the node's inputs.
_PLAIN = {
    ops.abs: "abs.out",
    ops.neg: "neg.out",
    ops.sqrt: "sqrt.out",
    ops.rsqrt: "rsqrt.out",
    ops.exp: "exp.out",
    ops.log: "log.out",
    ops.sin: "sin.out",
    ops.cos: "cos.out",
    ops.tanh: "tanh.out",
    ops.sigmoid: "sigmoid.out",
    ops.erf: "erf.out",
    ops.floor: "floor.out",
    ops.ceil: "ceil.out",
    ops.round: "round.out",
    ops.mul: "mul.out",
    ops.div: "div.out",
    ops.minimum: "minimum.out",
    ops.maximum: "maximum.out",
    ops.equal: "eq.Tensor_out",
    ops.not_equal: "ne.Tensor_out",
    ops.less: "lt.Tensor_out",
    ops.less_equal: "le.Tensor_out",
    ops.logical_not: "logical_not.out",
    ops.logical_and: "logical_and.out",
    ops.logical_or: "logical_or.out",
    ops.where: "where.self_out",
}


@lowering(*_PLAIN)
def plain(out: KernelEmitter, node: Node) -> None:
    out.call(_PLAIN[node.op], *node.inputs, into=node.output)


@lowering(ops.add, ops.sub, rules=[not_boolean])
def add_or_sub(out: KernelEmitter, node: Node) -> None:
    out.call(f"{node.op.name}.out", *node.inputs, 1, into=node.output)


@lowering(ops.pow, rules=[floating_point])
def pow_(out: KernelEmitter, node: Node) -> None:
    """Call the power kernel, for floats only: it computes integer powers in float, and rounds."""
    out.call("pow.Tensor_Tensor_out", *node.inputs, into=node.output)


@lowering(ops.remainder, rules=[data_is(torch.float32, torch.float64)])
def remainder(out: KernelEmitter, node: Node) -> None:
    """Call the remainder kernel, for floats only: for integers it keeps the dividend's sign."""
    out.call("remainder.Tensor_out", *node.inputs, into=node.output)


@lowering(ops.floor_div, rules=[not_half])
def floor_div(out: KernelEmitter, node: Node) -> None:
    out.call("div.out_mode", *node.inputs, "floor", into=node.output)


@lowering(ops.cast)
def cast(out: KernelEmitter, node: Node) -> None:
    out.call("_to_copy.out", node.inputs[0], False, None, into=node.output)


@lowering(ops.clamp)
def clamp(out: KernelEmitter, node: Node) -> None:
    dtype = node.output.dtype
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    # The kernel refuses limits that the type cannot hold.
    low, high = (
        limit if limit is None or math.isinf(limit) else min(max(limit, limits.min), limits.max)
        for limit in (node.attrs.low, node.attrs.high)
    )
    out.call("clamp.out", node.inputs[0], low, high, into=node.output)


@lowering(ops.gelu, rules=[floating_point])
def gelu(out: KernelEmitter, node: Node) -> None:
    out.call("gelu.out", node.inputs[0], node.attrs.approximate, into=node.output)


@lowering(ops.elu, rules=[floating_point])
def elu(out: KernelEmitter, node: Node) -> None:
    out.call("elu.out", node.inputs[0], node.attrs.alpha, 1, 1, into=node.output)


@lowering(ops.leaky_relu, rules=[floating_point])
def leaky_relu(out: KernelEmitter, node: Node) -> None:
    out.call("leaky_relu.out", node.inputs[0], node.attrs.slope, into=node.output)


@lowering(ops.sum, ops.mean)
def sum_or_mean(out: KernelEmitter, node: Node) -> None:
    (x,), axes = node.inputs, node.attrs.axes
    kernel = "sum.IntList_out" if node.op is ops.sum else "mean.out"
    if x.dtype.is_floating_point or len(axes) > 1:
        out.call(kernel, x, axes, True, x.dtype, into=node.output)
        return
    # Over a single axis the optimized kernel adds integers as float32, so add an axis of size 1.
    operand, result = (each.type.with_shape((*each.shape, 1)) for each in (x, node.output))
    sums = out.call(kernel, out.view(x, operand), (*axes, x.rank), True, x.dtype, into=result)
    out.bind(node.output, out.view(sums, node.output.type))


@lowering(ops.amax, ops.amin)
def extreme(out: KernelEmitter, node: Node) -> None:
    out.call(f"{node.op.name}.out", node.inputs[0], node.attrs.axes, True, into=node.output)


@lowering(ops.argmax, ops.argmin)
def index_of_extreme(out: KernelEmitter, node: Node) -> None:
    out.call(f"{node.op.name}.out", node.inputs[0], node.attrs.axes[0], True, into=node.output)


@lowering(ops.cumsum)
def cumsum(out: KernelEmitter, node: Node) -> None:
    """Call the cumsum kernel, in float64 if the sum is long.

    PyTorch keeps the running sum in float64, while the kernel keeps it in the type of its result.
    """
    (x,), axis = node.inputs, node.attrs.axis
    if x.dtype == torch.float32 and x.type.max_shape[axis] > _LONGEST_FLOAT32_CUMSUM:
        float64 = TensorType(torch.float64, x.shape)
        totals = out.call("cumsum.out", x, axis, float64.dtype, into=float64)
        out.call("_to_copy.out", totals, False, None, into=node.output)
    else:
        out.call("cumsum.out", x, axis, x.dtype, into=node.output)


@lowering(ops.reshape, exempt_from=[not_quantized])
def reshape(out: KernelEmitter, node: Node) -> None:
    out.bind(node.output, out.view(node.inputs[0], node.output.type))


@lowering(ops.transpose)
def transpose(out: KernelEmitter, node: Node) -> None:
    out.call("permute_copy.out", node.inputs[0], node.attrs.order, into=node.output)


@lowering(ops.broadcast)
def broadcast(out: KernelEmitter, node: Node) -> None:
    out.call("expand_copy.out", node.inputs[0], node.output.shape, False, into=node.output)


@lowering(ops.slice)
def slice_(out: KernelEmitter, node: Node) -> None:
    (x,), attrs = node.inputs, node.attrs
    axes = [axis for axis in range(x.rank) if attrs.sizes[axis] != x.shape[axis]] or [0]
    current = out.slot(x)
    for axis in axes:
        start, size, step = attrs.starts[axis], attrs.sizes[axis], attrs.steps[axis]
        partial = x.type.with_shape((*attrs.sizes[: axis + 1], *x.shape[axis + 1 :]))
        into = node.output if axis == axes[-1] else partial
        current = out.call(
            "slice_copy.Tensor_out", current, axis, start, start + size * step, step, into=into
        )


@lowering(ops.concat)
def concat(out: KernelEmitter, node: Node) -> None:
    out.call("cat.out", TypedList("tensor_list", node.inputs), node.attrs.axis, into=node.output)


@lowering(ops.pad)
def pad(out: KernelEmitter, node: Node) -> None:
    sides = [side for pair in reversed(node.attrs.padding) for side in pair]
    value = node.attrs.value
    if not (node.output.dtype == torch.int64 and isinstance(value, int)):
        value = torch.tensor(value, dtype=torch.float64).to(node.output.dtype).item()
    out.call("constant_pad_nd.out", node.inputs[0], sides, value, into=node.output)


@lowering(ops.take, rules=[one_scale], exempt_from=[not_quantized])
def take(out: KernelEmitter, node: Node) -> None:
    (x, indices), axis = node.inputs, node.attrs.axis
    if x.rank == 2 and axis == 0 and x.dtype.is_floating_point:
        out.call("embedding.out", x, indices, -1, False, False, into=node.output)
        return
    count = dims.product(indices.shape)
    vector = out.view(indices, indices.type.with_shape([count]))
    taken = out.call(
        "index_select.out", x, axis, vector, into=x.type.with_shape(with_size(x.shape, axis, count))
    )
    out.bind(node.output, out.view(taken, node.output.type))


@lowering(ops.put)
def put(out: KernelEmitter, node: Node) -> None:
    x, indices, values = node.inputs
    target = out.overwritable(x, node.output, also_read=[indices, values])
    per_axis = TypedList("optional_tensor_list", [*[None] * node.attrs.axis, indices])
    out.call_in_place("index_put_", target, per_axis, values, False)


@lowering(ops.iota)
def iota(out: KernelEmitter, node: Node) -> None:
    out.call("arange.start_out", 0, node.attrs.size, 1, into=node.output)


@lowering(ops.size_value)
def size_value(out: KernelEmitter, node: Node) -> None:
    out.call("scalar_tensor.out", node.attrs.size, into=node.output)


@lowering(ops.softmax, rules=[floating_point])
def softmax(out: KernelEmitter, node: Node) -> None:
    out.call("_softmax.out", node.inputs[0], node.output.rank - 1, False, into=node.output)


@lowering(ops.log_softmax, rules=[data_is(torch.float32)])
def log_softmax(out: KernelEmitter, node: Node) -> None:
    out.call("_log_softmax.out", node.inputs[0], node.output.rank - 1, False, into=node.output)


@lowering(ops.linear, rules=[not_boolean, not_half])
def linear(out: KernelEmitter, node: Node) -> None:
    x, weight, bias = node.inputs
    rows = dims.product(x.shape[:-1])
    matrix = out.view(x, x.type.with_shape((rows, x.shape[-1])))
    columns = out.call(
        "permute_copy.out", weight, (1, 0), into=weight.type.with_shape(weight.shape[::-1])
    )
    product = out.call(
        "addmm.out", bias, matrix, columns, 1, 1, into=x.type.with_shape((rows, weight.shape[0]))
    )
    out.bind(node.output, out.view(product, node.output.type))


@lowering(ops.matmul, rules=[not_boolean, not_half])
def matmul(out: KernelEmitter, node: Node) -> None:
    batch = node.output.shape[:-2]

    def stacked(x: Value) -> TensorSlot:
        full = x.type.with_shape((*batch, *x.shape[-2:]))
        slot = x if full == x.type else out.call("expand_copy.out", x, full.shape, False, into=full)
        return out.view(slot, x.type.with_shape((dims.product(batch), *x.shape[-2:])))

    left, right = map(stacked, node.inputs)
    if node.attrs.transpose_b:
        count, columns, depth = right.type.shape
        right = out.call(
            "permute_copy.out",
            right,
            (0, 2, 1),
            into=right.type.with_shape((count, depth, columns)),
        )
    product = out.call(
        "bmm.out",
        left,
        right,
        into=left.type.with_shape((*left.type.shape[:2], right.type.shape[2])),
    )
    out.bind(node.output, out.view(product, node.output.type))
