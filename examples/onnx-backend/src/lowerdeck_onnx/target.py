"""The target, and the ONNX nodes that each of its operators becomes."""

import torch

from lowerdeck.backend import Backend, Target, data_is, lowering, shapes_are_static
from lowerdeck.ir import Node, ops
from lowerdeck.passes import ELEMENTARY_DECOMPOSITIONS
from lowerdeck_onnx.files import RUNNER, SERIALIZER, Writer

# ONNX has these operators under the same names, capitalized.
ALIKE = (ops.add, ops.sub, ops.mul, ops.div, ops.exp, ops.sqrt, ops.tanh, ops.sigmoid, ops.erf)
RENAMED = {ops.maximum: "Max", ops.minimum: "Min", ops.sum: "ReduceSum", ops.amax: "ReduceMax"}
RENAMED |= {ops.reshape: "Reshape", ops.broadcast: "Expand"}


@lowering(*ALIKE, *RENAMED)
def one_node(out: Writer, node: Node) -> None:
    """Write one ONNX node. It takes the attributes, such as axes, as further operands."""
    kind = RENAMED.get(node.op) or node.op.name.capitalize()
    out.node(kind, *node.inputs, *vars(node.attrs).values(), into=node.output)


@lowering(ops.rsqrt)
def rsqrt(out: Writer, node: Node) -> None:
    out.node("Reciprocal", out.node("Sqrt", *node.inputs), into=node.output)


@lowering(ops.transpose)
def transpose(out: Writer, node: Node) -> None:
    out.node("Transpose", *node.inputs, into=node.output, perm=node.attrs.order)


@lowering(ops.concat)
def concat(out: Writer, node: Node) -> None:
    out.node("Concat", *node.inputs, into=node.output, axis=node.attrs.axis)


@lowering(ops.slice)
def slice_(out: Writer, node: Node) -> None:
    starts, sizes, steps = node.attrs.starts, node.attrs.sizes, node.attrs.steps
    ends = [start + size * step for start, size, step in zip(starts, sizes, steps, strict=True)]
    out.node("Slice", *node.inputs, starts, ends, range(len(starts)), steps, into=node.output)


@lowering(ops.matmul)
def matmul(out: Writer, node: Node) -> None:
    left, right = node.inputs
    order = [*range(right.rank - 2), right.rank - 1, right.rank - 2]
    factor = out.node("Transpose", right, perm=order) if node.attrs.transpose_b else right
    out.node("MatMul", left, factor, into=node.output)


LOWERINGS = [one_node, rsqrt, transpose, concat, slice_, matmul]
TARGET = Target(
    name="onnx",
    summary="An ONNX graph, for ONNX Runtime.",
    serializer=SERIALIZER.name,
    runner=RUNNER.name,
    rules=[data_is(torch.float32), shapes_are_static],
    decompositions=ELEMENTARY_DECOMPOSITIONS,
)
BACKEND = Backend([TARGET], [SERIALIZER], [RUNNER], LOWERINGS)
