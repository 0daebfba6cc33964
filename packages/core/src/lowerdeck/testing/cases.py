"""Chooses cases for an operator, so that they fall on both sides of a target's support rules."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.backend import LoweringTable, SupportRule
from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import (
    Builder,
    Graph,
    Method,
    Module,
    Node,
    Op,
    Origin,
    Port,
    TensorType,
    Value,
    format_graph,
    run_graph,
)
from lowerdeck.testing.drawing import Constant, Draw, Operand
from lowerdeck.testing.forms import sampler_of

_DRAWS = 120
# For any other arithmetic, import promotes booleans first.
_BOOLEAN_OPERATORS = ("logical", "where", "cast", "amax", "amin", "equal", "not_equal")


@dataclass(frozen=True)
class Case:
    """One application of an operator."""

    op: Op
    operands: Sequence[Operand]
    attrs: dict[str, Any]

    @property
    def inputs(self) -> list[torch.Tensor]:
        return [x for x in self.operands if isinstance(x, torch.Tensor)]

    def graph(self) -> Graph:
        """A fresh one each time, as compiling edits it."""
        values = [
            Value.constant(x.data)
            if isinstance(x, Constant)
            else Value(TensorType.of(x), name=f"x{i}")
            for i, x in enumerate(self.operands)
        ]
        graph = Graph(value for value in values if not value.is_constant)
        builder = Builder(graph, origin=Origin(self.op.name))
        graph.set_results(builder.emit(self.op, values, **self.attrs))
        return graph

    def module(self) -> Module:
        graph = self.graph()
        inputs = [Port(value.name, value.type) for value in graph.inputs]
        outputs = [Port(f"output_{i}", value.type) for i, value in enumerate(graph.outputs)]
        return Module({"forward": Method(graph, inputs, outputs)})

    def node(self) -> Node:
        (node,) = self.graph()
        return node

    def expected(self) -> list[torch.Tensor]:
        return run_graph(self.graph(), self.inputs)

    def __str__(self) -> str:
        return format_graph(self.graph())


def rules_of(op: Op, lowerings: LoweringTable) -> list[SupportRule]:
    own = (rule for entry in lowerings.by_op.get(op, ()) for rule in entry.rules)
    return list(dict.fromkeys([*lowerings.general_rules, *own]))


def broken_rules(case: Case, lowerings: LoweringTable) -> frozenset[SupportRule]:
    node = case.node()
    return frozenset(rule for rule in rules_of(case.op, lowerings) if rule.check(node))


def choose_cases(op: Op, lowerings: LoweringTable, count: int, seed: int) -> list[Case]:
    """`count` cases of the commonest kind, and one more for each element type and each rule that
    those leave out. The case for a rule breaks as few others as can be.
    """
    drawn = dict(enumerate(_valid_cases(op, seed)))
    traits = {
        index: {*broken_rules(case, lowerings), case.node().inputs[-1].dtype, case.inputs[0].dtype}
        for index, case in drawn.items()
    }
    plainest = sorted(drawn, key=lambda i: (torch.float32 not in traits[i], len(traits[i])))
    chosen = plainest[:count]
    for index in plainest[count:]:
        if traits[index].difference(*(traits[other] for other in chosen)):
            chosen.append(index)
    return [drawn[index] for index in chosen]


def _valid_cases(op: Op, seed: int) -> Iterator[Case]:
    sampler, draw = sampler_of(op), Draw(f"{op.name} {seed}")
    for _ in range(_DRAWS if sampler else 0):
        assert sampler
        case = Case(op, *sampler(draw, op))
        # A reference raises for operands of the wrong number or type.
        with contextlib.suppress(InvalidGraphError, TypeError, RuntimeError):
            if case.inputs and _is_meaningful(case):
                yield case


def _is_meaningful(case: Case) -> bool:
    node, results = case.node(), case.expected()
    is_arithmetic = node.arithmetic and not case.op.name.startswith(_BOOLEAN_OPERATORS)
    if is_arithmetic and node.inputs[0].dtype == torch.bool:
        return False
    return all(
        TensorType.of(y) == value.type and y.isfinite().all()
        for y, value in zip(results, node.outputs, strict=True)
    )
