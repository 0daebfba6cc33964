"""Lowerings of views, lookups and indexed writes."""

import math

import torch

from lowerdeck.backend import lowering
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels import operators, rules
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.c_folder.plan import Pointer
from lowerdeck.ir import Node, Value, ops


@lowering(ops.reshape, ops.reinterpret, exempt_from=[rules.not_quantized], note="No call.")
def view(out: Emitter, node: Node) -> None:
    out.bind(node.output, out.at(node.inputs[0]))


@lowering(ops.iota, note="A constant.")
def iota(out: Emitter, node: Node) -> None:
    out.bind(node.output, out.constant(torch.arange(node.attrs.size)))


def _index(out: Emitter, node: Node, result: Pointer, source: Value) -> None:
    """Call the kernel for `take` or `put`, which copies rows of bytes from `source`."""
    (x, indices, *_), axis = node.inputs, node.attrs.axis
    shape = x.type.max_shape
    out.call(
        f"ld_{node.op.name}_{TYPE_CODES[indices.dtype]}",
        *(result.cast(torch.int8), out.at(source).cast(torch.int8)),
        *(out.at(indices), indices.type.max_elements, math.prod(shape[:axis]), shape[axis]),
        math.prod(shape[axis + 1 :]) * x.dtype.itemsize,
    )


def _writable_copy(out: Emitter, node: Node) -> Pointer:
    """Return a node's result, filled with its first operand. It is the operand's own memory unless
    something still reads that.
    """
    x, *others = node.inputs
    is_also_read = any(out.at(other).storage is out.at(x).storage for other in others)
    return out.copy(out.result(node, over=[] if is_also_read else [x]), out.at(x), x.type.max_bytes)


@lowering(ops.take, note="Our own C. An index out of range is an error.")
def take(out: Emitter, node: Node) -> None:
    _index(out, node, out.result(node), node.inputs[0])


@lowering(ops.put, note="Our own C, in place where it can. An index out of range is an error.")
def put(out: Emitter, node: Node) -> None:
    _index(out, node, _writable_copy(out, node), node.inputs[2])


@lowering(operators.accumulate, rules=[rules.numbers], note=rules.NOTE)
def accumulate(out: Emitter, node: Node) -> None:
    x, positions, values = node.inputs
    out.call(
        f"ld_accumulate_{TYPE_CODES[x.dtype]}",
        *(_writable_copy(out, node), out.at(values), out.at(positions)),
        *(values.type.max_elements, x.type.max_elements),
    )
