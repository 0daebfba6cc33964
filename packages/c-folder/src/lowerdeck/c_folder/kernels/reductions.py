"""Lowerings of reductions, running sums, norms and sorting."""

import math

from lowerdeck.backend import lowering, support_rule
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels import operators, rules
from lowerdeck.c_folder.kernels.axes import Sizes, rows_count_width
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.c_folder.plan import Argument
from lowerdeck.ir import Node, ops


def _three_axes(node: Node) -> Sizes | None:
    axes = [node.attrs.axis] if node.op is ops.cumsum else node.attrs.axes
    return rows_count_width(node.inputs[0].type.max_shape, axes)


@support_rule
def axes_are_neighbours(node: Node) -> str | None:
    """The reduced axes are neighbours."""
    return None if _three_axes(node) else f"they are {node.attrs.axes}"


def _reduce(out: Emitter, node: Node) -> None:
    (x,), sizes = node.inputs, _three_axes(node)
    assert sizes
    function = f"ld_{node.op.name.removeprefix('reduce_')}_{TYPE_CODES[x.dtype]}"
    out.call(function, out.result(node), out.at(x), *sizes)


mean = lowering(ops.mean, rules=[rules.floats, axes_are_neighbours], note=rules.NOTE)(_reduce)

totals = lowering(
    ops.sum, operators.reduce_product, rules=[rules.numbers, axes_are_neighbours], note=rules.NOTE
)(_reduce)

cumsum = lowering(ops.cumsum, rules=[rules.numbers], note=rules.NOTE)(_reduce)

extremes = lowering(ops.amax, ops.amin, rules=[axes_are_neighbours], note=rules.NOTE)(_reduce)

positions = lowering(ops.argmax, ops.argmin, note=rules.NOTE)(_reduce)


@lowering(operators.sorted_positions, note="Our own C: an insertion sort.")
def sorted_positions(out: Emitter, node: Node) -> None:
    (x,), attrs = node.inputs, node.attrs
    *rows, length = x.type.max_shape
    sizes = (math.prod(rows), length, attrs.count, int(attrs.descending))
    out.call(f"ld_rank_{TYPE_CODES[x.dtype]}", out.result(node), out.at(x), *sizes)


@lowering(ops.layer_norm, ops.rms_norm, rules=[rules.floats], note=rules.NOTE)
def norm(out: Emitter, node: Node) -> None:
    result = out.result(node, over=node.inputs[:1] if node.output.rank > 1 else ())
    *outer, length = node.output.type.max_shape
    arguments: list[Argument] = [result, *map(out.at, node.inputs), math.prod(outer), length]
    arguments.append(float(node.attrs.eps))
    # One product for the square of each element, and one for its weight.
    out.call(f"ld_{node.op.name}_f32", *arguments, macs=2 * node.output.type.max_elements)
