"""Lowerings of matrix products and softmax."""

from lowerdeck.backend import constant_bias, constant_weights, lowering
from lowerdeck.ir import Node, ops
from lowerdeck_xnnpack import schema
from lowerdeck_xnnpack.emitter import GraphEmitter


@lowering(ops.linear, rules=[constant_weights, constant_bias])
def linear(out: GraphEmitter, node: Node) -> None:
    parameters = out.parameters(node, node.inputs[1], "linear")
    out.node_with_clamp("fully_connected", node.output, **parameters)


@lowering(ops.matmul)
def matmul(out: GraphEmitter, node: Node) -> None:
    left, right = map(out.id, node.inputs)
    flags = schema.TRANSPOSE_B if node.attrs.transpose_b else 0
    out.node("batch_matmul", left=left, right=right, output=out.id(node.output), flags=flags)


@lowering(ops.softmax)
def softmax(out: GraphEmitter, node: Node) -> None:
    out.node("softmax", input=out.id(node.inputs[0]), output=out.id(node.output))
