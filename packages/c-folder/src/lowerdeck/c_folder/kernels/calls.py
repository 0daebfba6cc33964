"""The ways in which an elementwise kernel is called."""

from collections.abc import Sequence

from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels.axes import Sizes, broadcast_parts
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.c_folder.plan import Argument, Pointer
from lowerdeck.ir import Node, Value


def fitted_pointers(
    out: Emitter, values: Sequence[Value], rank: int
) -> tuple[Sizes, list[tuple[Pointer, Sizes]]]:
    """Fit values that broadcast to a kernel of `rank` axes. The first value is the result.

    Return the loops around the call, and for each value its pointer and the shape of one call.
    """
    loops, parts = broadcast_parts([x.type.max_shape for x in values], rank)
    pairs = zip(values, parts, strict=True)
    return loops, [(out.at(x).moving(*part.strides), part.shape) for x, part in pairs]


def call_binary(out: Emitter, node: Node, function: str, *rest: Argument) -> None:
    """Call a kernel of two operands, which takes one axis and a step of 1 or 0 per operand."""
    out.result(node, over=[x for x in node.inputs if x.dtype == node.output.dtype])
    loops, ((result, shape), *operands) = fitted_pointers(out, (node.output, *node.inputs), rank=1)
    stepped = (each for x, part in operands for each in (x, int(part == shape)))
    out.call(function, result, *stepped, *shape, *rest, loops=loops)


def call_flat(
    out: Emitter, node: Node, function: str, *rest: Argument, may_overwrite: bool = False
) -> None:
    """Call a kernel that takes its result, one operand and a count."""
    result = out.result(node, over=node.inputs[:1] if may_overwrite else ())
    out.call(function, result, out.at(node.inputs[0]), node.output.type.max_elements, *rest)


def call_typed_binary(out: Emitter, node: Node) -> None:
    """Call the portable kernel of two operands that is named after a node's operator and type."""
    call_binary(out, node, f"ld_{node.op.name}_{TYPE_CODES[node.inputs[-1].dtype]}")


def call_float_unary(out: Emitter, node: Node) -> None:
    """Call the portable kernel of one float operand that is named after a node's operator."""
    call_flat(out, node, f"ld_{node.op.name}_f32", may_overwrite=True)
