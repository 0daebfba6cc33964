"""Moves work from each layer's rotary embedding to the tables of sines and cosines.

Models write the embedding as `x * cos + concat(-second_half, first_half) * sin`. All layers share
the tables, so what is done to them is done once in a call, when duplicates have been merged.
"""

import itertools

import torch

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite, uniform


def fold_into_tables(graph: Graph) -> None:
    apply_rewrites(graph, [_sign_into_sines, _scale_into_tables])


@rewrite(ops.mul)
def _sign_into_sines(b: Builder, node: Node) -> Replacement:
    """Rewrite `concat(-a, b) * table` as `concat(a, b) * (table * signs)`."""
    for x, table in itertools.permutations(node.inputs):
        joined = x.made_by(ops.concat)
        if not joined or not x.only_user or not _is_table(table, x):
            continue
        axis, (first, *others) = joined.attrs.axis, joined.inputs
        negation, length = first.made_by(ops.neg), x.shape[axis]
        if (
            negation
            and axis == x.rank - 1
            and isinstance(length, int)
            and table.shape[-1] == length
        ):
            signs = torch.where(torch.arange(length) < first.type.max_shape[axis], -1.0, 1.0)
            swapped = b.concat(negation.inputs[0], *others, axis=axis)
            return b.mul(swapped, b.mul(table, b.constant(signs)))
    return None


@rewrite(ops.mul)
def _scale_into_tables(b: Builder, node: Node) -> Replacement:
    """Rewrite `(x * cos + y * sin) * scale` as `x * (cos * scale) + y * (sin * scale)`."""
    rotated, factor = node.inputs
    total, scale = rotated.made_by(ops.add), uniform(factor)
    # A larger factor could make a term overflow where the scaled sum does not.
    if not total or not rotated.only_user or scale is None or not 0 < scale <= 1:
        return None
    products = [x.made_by(ops.mul) if x.only_user else None for x in total.inputs]
    terms = [each.inputs for each in products if each and _is_table(*each.inputs[::-1])]
    if len(terms) < len(products) or rotated.shape != node.output.shape:
        return None
    return b.add(*(b.mul(x, b.mul(table, scale)) for x, table in terms))


def _is_table(table: Value, x: Value) -> bool:
    """Return whether a factor of `x` is computed, and is repeated over some of its axes.

    A constant is left alone, since the file would grow by its changed copies.
    """
    is_float = table.dtype == x.dtype == torch.float32
    return is_float and not table.is_constant and table.type.max_elements < x.type.max_elements
