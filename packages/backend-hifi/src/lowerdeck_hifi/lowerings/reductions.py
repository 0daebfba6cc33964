"""Lowerings of reductions, running sums and sorting."""

import math

import torch

from lowerdeck.backend import data_is, lowering, support_rule
from lowerdeck.c_folder import SCRATCH, Emitter
from lowerdeck.ir import Node, ops
from lowerdeck_hifi import operators, rules, scratch
from lowerdeck_hifi.axes import Sizes, reduction_for_nnlib, rows_count_width
from lowerdeck_hifi.kernels import TYPE_CODES
from lowerdeck_hifi.lowerings.scaled import ASYMMETRIC


def _three_axes(node: Node) -> Sizes | None:
    axes = [node.attrs.axis] if node.op is ops.cumsum else node.attrs.axes
    return rows_count_width(node.inputs[0].type.max_shape, axes)


@support_rule
def axes_are_neighbours(node: Node) -> str | None:
    """The reduced axes are neighbours."""
    return None if _three_axes(node) else f"they are {node.attrs.axes}"


@support_rule
def fits_four_axes(node: Node) -> str | None:
    """The input's axes can be regrouped into four, of which no reduced one is longer than 1024."""
    shape = node.inputs[0].type.max_shape
    return None if reduction_for_nnlib(shape, node.attrs.axes) else f"they are {shape}"


@lowering(
    operators.scaled_sum,
    ops.amax,
    rules=[data_is(torch.int8, torch.int16), fits_four_axes],
    note="nnlib.",
)
def reduce_in_nnlib(out: Emitter, node: Node) -> None:
    (x,), is_sum = node.inputs, node.op is operators.scaled_sum
    fitted = reduction_for_nnlib(x.type.max_shape, node.attrs.axes)
    assert fitted
    (shape, axes), attrs, type = fitted, node.attrs, ASYMMETRIC[x.dtype]
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    out.call(
        f"xa_nn_reduce_{'mean' if is_sum else 'max'}_4D_{type}_{type}",
        *(out.result(node), reduced, out.at(x), shape, axes, len(shape), len(shape), len(axes)),
        *((attrs.zero_points[0], *attrs.scale, attrs.zero_points[1]) if is_sum else ()),
        SCRATCH,
        scratch=scratch.reduction(shape, axes, x.dtype, is_sum),
    )


def _reduce(out: Emitter, node: Node) -> None:
    (x,), sizes = node.inputs, _three_axes(node)
    assert sizes
    function = f"ld_{node.op.name.removeprefix('reduce_')}_{TYPE_CODES[x.dtype]}"
    out.call(function, out.result(node), out.at(x), *sizes)


_OWN = "Our own C."

mean = lowering(ops.mean, rules=[rules.floats, axes_are_neighbours], note=_OWN)(_reduce)

totals = lowering(
    ops.sum, operators.reduce_product, rules=[rules.numbers, axes_are_neighbours], note=_OWN
)(_reduce)

cumsum = lowering(ops.cumsum, rules=[rules.numbers], note=_OWN)(_reduce)

extremes = lowering(ops.amax, ops.amin, rules=[axes_are_neighbours], note=_OWN)(_reduce)

positions = lowering(ops.argmax, ops.argmin, note=_OWN)(_reduce)


@lowering(operators.sorted_positions, note="Our own C: an insertion sort.")
def sorted_positions(out: Emitter, node: Node) -> None:
    (x,), attrs = node.inputs, node.attrs
    *rows, length = x.type.max_shape
    sizes = (math.prod(rows), length, attrs.count, int(attrs.descending))
    out.call(f"ld_rank_{TYPE_CODES[x.dtype]}", out.result(node), out.at(x), *sizes)
