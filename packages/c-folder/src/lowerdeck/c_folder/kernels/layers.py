"""Lowerings of float products, convolutions and pools, for a target with no library."""

import math
from collections.abc import Sequence

from lowerdeck.backend import lowering, support_rule, two_dimensional
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels import rules
from lowerdeck.c_folder.kernels.axes import broadcast_parts
from lowerdeck.c_folder.kernels.rules import NOTE
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.c_folder.plan import Pointer
from lowerdeck.ir import Node, ops


@lowering(ops.linear, rules=[rules.floats], note=NOTE)
def linear(out: Emitter, node: Node) -> None:
    (*outer, depth), columns = node.inputs[0].type.max_shape, node.output.type.max_shape[-1]
    tensors = out.result(node), *map(out.at, node.inputs)
    sizes = math.prod(outer), depth, columns
    out.call("ld_matmul_f32", *tensors, *sizes, 1, depth, macs=node.arithmetic)


@lowering(ops.matmul, rules=[rules.floats], note=NOTE)
def matmul(out: Emitter, node: Node) -> None:
    out.result(node)
    values = node.output, *node.inputs
    loops, parts = broadcast_parts([x.type.max_shape[:-2] for x in values], rank=0)
    tensors = [
        out.at(x).moving(*(stride * math.prod(x.type.max_shape[-2:]) for stride in part.strides))
        for x, part in zip(values, parts, strict=True)
    ]
    (rows, depth), columns = node.inputs[0].type.max_shape[-2:], node.output.type.max_shape[-1]
    steps = (1, depth) if node.attrs.transpose_b else (columns, 1)
    sizes = rows, depth, columns, *steps
    out.call("ld_matmul_f32", *tensors, "NULL", *sizes, loops=loops, macs=node.arithmetic)


def image_pointers(out: Emitter, node: Node) -> list[Pointer]:
    """Place a node's result, and return pointers to it and the input that advance by one image."""
    out.result(node)
    values = (node.output, node.inputs[0])
    return [out.at(x).moving(math.prod(x.type.max_shape[1:])) for x in values]


def window_geometry(node: Node, window: Sequence[int]) -> list[int]:
    """Return the arguments that `LD_POOL_PARAMETERS` declares, for a convolution or a pool."""
    (y_stride, x_stride), ((top, _), (left, _)) = node.attrs.stride, node.attrs.padding
    image, result = node.inputs[0].type.max_shape[1:], node.output.type.max_shape[1:3]
    return [*image, *window, x_stride, y_stride, left, top, *result]


@lowering(ops.conv, rules=[rules.floats, two_dimensional], note=NOTE)
def conv(out: Emitter, node: Node) -> None:
    outputs, *window, _ = node.inputs[1].type.max_shape
    out.call(
        "ld_conv_f32",
        *image_pointers(out, node),
        *map(out.at, node.inputs[1:]),
        *window_geometry(node, window),
        *(*reversed(node.attrs.dilation), outputs, node.attrs.groups),
        loops=node.output.type.max_shape[:1],
        macs=node.arithmetic,
    )


def call_pool(out: Emitter, node: Node) -> None:
    """Call the portable kernel of a maximum or average pool, once for each image."""
    kind = "max" if node.op is ops.max_pool else "avg"
    out.call(
        f"ld_{kind}_pool_{TYPE_CODES[node.output.dtype]}",
        *image_pointers(out, node),
        *window_geometry(node, node.attrs.window),
        loops=node.output.type.max_shape[:1],
    )


@support_rule
def undilated(node: Node) -> str | None:
    """The window is not dilated."""
    return None if set(node.attrs.dilation) == {1} else f"the dilation is {node.attrs.dilation}"


max_pool = lowering(ops.max_pool, rules=[rules.numbers, undilated], note=NOTE)(call_pool)

avg_pool = lowering(ops.avg_pool, rules=[rules.floats], note=NOTE)(call_pool)
