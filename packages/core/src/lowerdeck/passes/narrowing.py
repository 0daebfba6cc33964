"""Makes convolutions compute only the outputs that are read, as a streaming model needs."""

import math
from collections.abc import Sequence

from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops
from lowerdeck.passes.convolutions import conv_at, sliced
from lowerdeck.passes.rewriting import replace_node
from lowerdeck.passes.slicing import LARGEST_SHARE, operand_axes


def narrow_convolutions(graph: Graph) -> None:
    """Move every slice of a convolution's result ahead of it, and of the convolutions before it.

    Unlike `slice_early`, this takes slices of any size and step, and several slices of one value.
    It also slices away the inputs that a dilation skips. So it suits a target on which a strided
    slice is cheap, and which takes any stride.
    """
    after_conv: set[Node | None] = set()
    for node in graph:
        passes_on = len(node.outputs) == 1 and _passes_slices_on(node)
        if node.op is ops.conv or (
            passes_on and any(x.producer in after_conv for x in node.inputs)
        ):
            after_conv.add(node)
    for node in reversed(list(graph)):
        if node in after_conv and not node.is_erased and node.output.type.is_static:
            _narrow(graph, node)


def _passes_slices_on(node: Node) -> bool:
    return Trait.ELEMENTWISE in node.op.traits or _is_static_slice(node) or node.op in (
        ops.reshape, ops.transpose, ops.linear, ops.layer_norm, ops.rms_norm
    )  # fmt: skip


def _narrow(graph: Graph, node: Node) -> None:
    users, kept = list(node.output.users), _read_positions(node.output)
    b, shape = Builder.at(graph, node), node.output.type.max_shape
    cuts = {axis: each for axis, each in enumerate(kept) if len(each) != shape[axis]}
    if not all(kept) or not all(x.type.is_static for x in node.inputs):
        return
    if node.op is ops.conv:
        kept[0], kept[-1] = range(shape[0]), range(shape[-1])
        result = conv_at(b, node, kept[1:-1], skips_gaps=True)
    else:
        result = _on_slices(b, node, cuts) if cuts else None
    if not result:
        return
    if result.shape == shape:
        replace_node(graph, node, [result], "narrow_convolutions")
        return
    for user in users:
        inner = [
            range(
                (read.start - whole.start) // whole.step, len(whole), read.step // whole.step or 1
            )
            for read, whole in zip(_positions_of(user), kept, strict=True)
        ]
        parts = [each[:size] for each, size in zip(inner, user.output.type.max_shape, strict=True)]
        new = sliced(Builder.at(graph, user), result, dict(enumerate(parts)))
        replace_node(graph, user, [new], "narrow_convolutions")


def _is_static_slice(node: Node) -> bool:
    numbers = (*node.attrs.starts, *node.attrs.sizes) if node.op is ops.slice else [None]
    return all(isinstance(each, int) for each in numbers) and 0 not in node.attrs.sizes


def _positions_of(slice_: Node) -> list[range]:
    axes = zip(slice_.attrs.starts, slice_.attrs.sizes, slice_.attrs.steps, strict=True)
    return [range(start, start + size * step, step) for start, size, step in axes]


def _read_positions(value: Value) -> list[range]:
    """Return, for each axis, the fewest evenly spaced positions that hold all that is read."""
    if not value.users or not all(map(_is_static_slice, value.users)):
        return [range(size) for size in value.type.max_shape]
    return list(map(_hull, zip(*map(_positions_of, value.users), strict=True)))


def _hull(ranges: Sequence[range]) -> range:
    first, last = min(each[0] for each in ranges), max(each[-1] for each in ranges)
    step = math.gcd(*(position - first for each in ranges for position in each[:2]))
    return range(first, last + 1, step or 1)


def _on_slices(b: Builder, node: Node, cuts: dict[int, range]) -> Value | None:
    """Apply a node to slices of its operands, so that it gives these positions of its result."""
    if node.op is ops.slice:
        read = dict(enumerate(_positions_of(node)))
        read |= {axis: read[axis][cut.start : cut.stop : cut.step] for axis, cut in cuts.items()}
        return sliced(b, node.inputs[0], read)
    shape = node.output.type.max_shape
    sizes = [len(cuts[axis]) if axis in cuts else size for axis, size in enumerate(shape)]
    # With several operands, one slice would become several.
    is_small = math.prod(sizes) <= LARGEST_SHARE * math.prod(shape)
    if not is_small and len({x for x in node.inputs if not x.is_constant}) > 1:
        return None
    maps = {axis: operand_axes(node, axis) for axis in cuts}
    if not all(maps.values()):
        return None
    operands = [
        sliced(b, x, {maps[axis][index]: cuts[axis] for axis in cuts if index in maps[axis]})
        for index, x in enumerate(node.inputs)
    ]
    return b.like(node, *operands, **{"shape": sizes} if node.op is ops.reshape else {})
