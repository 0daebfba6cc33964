"""A stable `sort` for a runtime that has only `topk`, whose order of ties is unspecified."""

import torch

from lowerdeck.ir import Builder, Node, Value, dims
from lowerdeck.passes.decompositions.aten_calls import rewrite_call
from lowerdeck.passes.rewriting import Replacement


@rewrite_call("sort.stable", any_shapes=True)
def sort_by_topk(
    b: Builder, node: Node, x: Value, stable: bool, axis: int, descending: bool
) -> Replacement:
    """Compute `sort` as a `topk` of all elements, and a second `topk` that orders the ties."""
    length, index_type = x.shape[axis], node.outputs[1].type

    def ordered(keys: Value, largest: bool) -> tuple[Value, Value]:
        arguments = keys, length, axis, largest, True
        values, indices = b.call(
            torch.ops.aten.topk.default, *arguments, types=[keys.type, index_type]
        )
        return values, indices

    values, indices = ordered(x, descending)
    if not node.outputs[1].users:
        return values, indices
    # A selection may be empty, and then has no first element.
    first = dims.minimum(length, 1) if dims.depends_on_data(length) else 1
    previous = b.concat(
        b.narrow(values, axis, 0, first), b.narrow(values, axis, 0, length - first), axis=axis
    )
    has_number = b.logical_or(b.equal(values, values), b.equal(previous, previous))
    starts_run = b.logical_and(b.not_equal(values, previous), has_number)
    offsets = b.cumsum(b.where(starts_run, b.tensor(length, torch.int64), 0), axis=axis)
    return values, b.sub(ordered(b.add(offsets, indices), largest=False)[0], offsets)
