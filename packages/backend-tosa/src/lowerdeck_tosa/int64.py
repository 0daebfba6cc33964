"""The model's int64s in a format that has none.

Inputs and outputs are int32. State is too if its new value is proved to fit, and else is a pair of
int32s for each element, the low word first. In between, arithmetic is exact.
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


def _split_wide_integers(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        narrowed = _declare_int32_inputs(graph)
        clamp_indices(graph)
        wide_state = _widen_state(graph, narrowed)
        drop_index_clamps(graph, has_int64=lambda node: False)
        splits = functools.partial(_splits, graph)
        emulate_int64(graph, splits, has_fallback=False, int64_state=wide_state)


WIDE_INTEGERS = Pass("wide-integers", _split_wide_integers)
"""Follows the pass `quantize`, ahead of `integers`."""


def _declare_int32_inputs(graph: Graph) -> dict[Value, Value]:
    """Cast int64 inputs and state to int32 and back, which is free and gives them a range."""
    b, narrowed = Builder(graph, next(iter(graph), None)), {}
    for x in (*graph.inputs, *graph.states):
        if x.dtype == torch.int64 and x.type.is_static and x.type.max_elements:
            users = list(x.users)
            narrowed[x] = b.cast(b.cast(x, torch.int32), torch.int64)
            graph.replace_uses(x, narrowed[x], users)
    return narrowed


def _widen_state(graph: Graph, narrowed: dict[Value, Value]) -> set[Value]:
    """Take those casts off the state that may outgrow int32, and return that state."""

    def may_outgrow(x: Value) -> bool:
        held = Value.constant(graph.states[x].initial), graph.updates.get(x, narrowed[x])
        return any(map(may_exceed_int32, held))

    wide: set[Value] = set()
    forget_ranges(graph)
    while found := [x for x in graph.states if x in narrowed and x not in wide and may_outgrow(x)]:
        for x in found:
            graph.replace_uses(narrowed[x], x)
        wide.update(found)
        forget_ranges(graph)
    return wide


def _splits(graph: Graph, node: Node) -> bool:
    if node.output.dtype == torch.int32 and node.op is ops.mul:
        # TOSA's product wraps as PyTorch's does.
        return False
    # An output with a constant past int32 in it would fail nearly every call, so it is refused.
    has_large_constant = rules.constants_fit_int32.check(node) or (
        node.op is ops.pad and fill_fits.check(node)
    )
    return not (
        has_large_constant and node.output in graph.outputs and may_exceed_int32(node.output)
    )


def is_stored_as_pairs(graph: Graph, x: Value) -> bool:
    """Whether a state has 64 bits in the file."""
    if x not in graph.states or x.dtype != torch.int64:
        return False
    update = graph.updates.get(x)
    return (
        bool(update and update.made_by(ops.join_words))
        or any(user.op is ops.high_word for user in x.users)
        or may_exceed_int32(Value.constant(graph.states[x].initial))
    )


class PairEmitter(GraphEmitter):
    """Stores the ends with these names as pairs of int32s."""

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
