"""Stores and computes the model's int64 values in TOSA, which has no int64.

Inputs and outputs are int32. State is int32 too if its new value is proved to fit, and otherwise a
pair of int32s for each element, low word first. Arithmetic in between is exact.
"""

import functools
from collections.abc import Collection

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import Pass, forget_ranges
from lowerdeck.passes.integer import (
    clamp_indices,
    drop_index_clamps,
    emulate_int64,
    may_exceed_int32,
)
from lowerdeck_tosa import rules, schema
from lowerdeck_tosa.emitter import GraphEmitter, Tensor
from lowerdeck_tosa.lowerings.movement import fill_fits


def _emulate_int64(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        narrowed = _declare_int32_inputs(graph)
        clamp_indices(graph)
        int64_state = _keep_int64_state(graph, narrowed)
        drop_index_clamps(graph, has_int64=lambda node: False)
        should_emulate = functools.partial(_should_emulate, graph)
        emulate_int64(graph, should_emulate, has_fallback=False, int64_state=int64_state)


EMULATE_INT64 = Pass("emulate-int64", _emulate_int64)
"""The pass that emulates int64 with int32. It runs between `quantize` and `integers`."""


def _declare_int32_inputs(graph: Graph) -> dict[Value, Value]:
    """Cast int64 inputs and state to int32 and back, which is free and gives them a range."""
    b, narrowed = Builder(graph, next(iter(graph), None)), {}
    for x in (*graph.inputs, *graph.states):
        if x.dtype == torch.int64 and x.type.is_static and x.type.max_elements:
            users = list(x.users)
            narrowed[x] = b.cast(b.cast(x, torch.int32), torch.int64)
            graph.replace_uses(x, narrowed[x], users)
    return narrowed


def _keep_int64_state(graph: Graph, narrowed: dict[Value, Value]) -> set[Value]:
    """Remove the casts to int32 from the state that may outgrow it, and return that state."""

    def may_outgrow(x: Value) -> bool:
        held = Value.constant(graph.states[x].initial), graph.updates.get(x, narrowed[x])
        return any(map(may_exceed_int32, held))

    kept: set[Value] = set()
    forget_ranges(graph)
    while found := [x for x in graph.states if x in narrowed and x not in kept and may_outgrow(x)]:
        for x in found:
            graph.replace_uses(narrowed[x], x)
        kept.update(found)
        forget_ranges(graph)
    return kept


def _should_emulate(graph: Graph, node: Node) -> bool:
    if node.output.dtype == torch.int32 and node.op is ops.mul:
        # TOSA's product wraps as PyTorch's does.
        return False
    # An output that holds a constant beyond int32 would fail nearly every call, so refuse it.
    has_large_constant = rules.constants_fit_int32.check(node) or (
        node.op is ops.pad and fill_fits.check(node)
    )
    return not (
        has_large_constant and node.output in graph.outputs and may_exceed_int32(node.output)
    )


def is_stored_as_pairs(graph: Graph, x: Value) -> bool:
    """Return whether a value is state that the file stores with all 64 bits."""
    if x not in graph.states or x.dtype != torch.int64:
        return False
    update = graph.updates.get(x)
    return (
        bool(update and update.made_by(ops.join_words))
        or any(user.op is ops.high_word for user in x.users)
        or may_exceed_int32(Value.constant(graph.states[x].initial))
    )


class PairEmitter(GraphEmitter):
    """An emitter that stores the named inputs and outputs as pairs of int32s."""

    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self._names = names

    def input(self, name: str, value: Value) -> Tensor:
        if name not in self._names:
            return super().input(name, value)
        entry = Tensor((value.type.max_elements, 2), schema.Type.INT32, name=name)
        self.bind_pairs(value, entry)
        return entry

    def named_output(self, name: str, value: Value) -> Tensor:
        return self.pairs(value) if name in self._names else self.output(value)
