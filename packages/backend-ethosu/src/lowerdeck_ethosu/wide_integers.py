"""Decides where the integers run that are not proved to fit in the NPU's int32."""

import functools

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Node, ops
from lowerdeck.passes import Pass
from lowerdeck.passes.integer import clamp_indices, drop_index_clamps, split_wide_integers

_LOOKUPS = (ops.take, ops.put)
_FASTER_ON_THE_CPU = (ops.mul, ops.sum, ops.floor_div, ops.remainder)
"""On int64 each is a kernel call or a few, against up to hundreds of the NPU's operations."""


def _bound_indices(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        clamp_indices(graph)


def _split_wide_integers(compilation: Compilation) -> None:
    has_gather = ops.take in compilation.lowerings.by_op
    for graph in compilation.module.graphs:
        drop_index_clamps(graph, has_int64=functools.partial(_looks_up_on_cpu, has_gather))
        split_wide_integers(graph, functools.partial(_splits, has_gather), has_fallback=True)


def _looks_up_on_cpu(has_gather: bool, node: Node) -> bool:
    if node.op in _LOOKUPS:
        return not has_gather and not node.inputs[1].is_constant
    return node.op is ops.aten


def _splits(has_gather: bool, node: Node) -> bool:
    if any(x.dtype.is_floating_point for x in (*node.inputs, *node.outputs)):
        return False
    if node.op is ops.floor_div and not has_gather:
        # The NPUs without a gather have no division either.
        return False
    is_int64 = node.output.dtype == torch.int64
    return not _looks_up_on_cpu(has_gather, node) and not (
        is_int64 and node.op in _FASTER_ON_THE_CPU
    )


BOUND_INDICES = Pass("bound-indices", _bound_indices)
"""Comes before `decompose`, so that the support rules see the ranges of indices."""
WIDE_INTEGERS = Pass("wide-integers", _split_wide_integers)
"""Follows the pass `quantize`, ahead of `integers`."""
