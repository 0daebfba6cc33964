"""The passes that emulate integers which may exceed int32 on the NPU, or leave them to the CPU."""

import functools

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Node, ops
from lowerdeck.passes import Pass
from lowerdeck.passes.integer import (
    clamp_indices,
    drop_index_clamps,
    emulate_int64,
    may_exceed_int32,
)

_LOOKUPS = (ops.take, ops.put)
_FASTER_ON_THE_CPU = (ops.mul, ops.sum, ops.floor_div, ops.remainder)
"""Operators that take a few kernel calls on int64, but up to hundreds of NPU operations.

With `strict`, which forbids CPU kernels, they run on the NPU anyway.
"""


def _bound_indices(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        clamp_indices(graph)


def _emulate_int64(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        drop_index_clamps(graph, has_int64=functools.partial(_looks_up_on_cpu, compilation))
        emulate_int64(graph, functools.partial(_splits_for_npu, compilation), has_fallback=True)


def _looks_up_on_cpu(compilation: Compilation, node: Node) -> bool:
    if node.op in _LOOKUPS:
        return node.op not in compilation.lowerings.by_op and not node.inputs[1].is_constant
    return node.op is ops.aten


def _splits_for_npu(compilation: Compilation, node: Node) -> bool:
    """Return whether a node becomes several int32 operators, rather than run on the CPU."""
    has_floats = any(x.dtype.is_floating_point for x in (*node.inputs, *node.outputs))
    if has_floats or _looks_up_on_cpu(compilation, node):
        return False
    if node.op is ops.floor_div and not any(map(may_exceed_int32, node.inputs)):
        # With operands that fit in int32, the NPU's own division is used, if it has one.
        return node.op in compilation.lowerings.by_op
    is_slow = node.output.dtype == torch.int64 and node.op in _FASTER_ON_THE_CPU
    return compilation.strict or not is_slow


BOUND_INDICES = Pass("bound-indices", _bound_indices)
"""The pass that bounds indices. It precedes `decompose`, so that support rules see their ranges."""
EMULATE_INT64 = Pass("emulate-int64", _emulate_int64)
"""The pass that splits int64 values into int32 parts. It runs between `quantize` and `integers`."""
