"""Chooses test cases for an operator, on both sides of each of a target's support rules."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.backend import LoweringTable, SupportRule, Target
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
from lowerdeck.ir.op import REGISTRY
from lowerdeck.testing.drawing import Constant, Draw, Operand
from lowerdeck.testing.samplers import sampler_of

_DRAWS = 120
# Only these operators compute on booleans. For all others, import promotes booleans first.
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

    @property
    def has_floats(self) -> bool:
        node = self.node()
        return any(x.dtype.is_floating_point for x in (*node.inputs, *node.outputs))

    @property
    def is_identity(self) -> bool:
        """Whether the result merely equals an operand, so that the operator may be removed."""
        operands = (x.data if isinstance(x, Constant) else x for x in self.operands)
        result = self.expected()[0]
        return any(x.dtype == result.dtype and x.equal(result) for x in operands)

    def graph(self) -> Graph:
        """Build the case's graph. Each call gives a new one, because compiling edits it."""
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

    def broken(self, rules: Sequence[SupportRule]) -> set[SupportRule]:
        """Return those of the rules that this case breaks."""
        node = self.node()
        return {rule for rule in rules if rule.check(node)}

    def expected(self) -> list[torch.Tensor]:
        return run_graph(self.graph(), self.inputs)

    def __str__(self) -> str:
        return format_graph(self.graph())


def operators_to_test(lowerings: LoweringTable, seed: int) -> list[str]:
    """Return the names of core's operators, and of the plugins' operators that a target lowers.

    The kit can test a plugin's operator only if that takes no attributes of its own.
    """
    return sorted(
        name
        for name, op in REGISTRY.items()
        if sampler_of(op)
        and (name == op.name or (op in lowerings.by_op and any(_valid_cases(op, seed))))
    )


def rules_of(op: Op, target: Target, lowerings: LoweringTable) -> list[SupportRule]:
    """Return the rules that bind an operator: general ones, its lowerings', and the schemes'."""
    rows = (row for scheme in target.schemes for row in scheme.policy.table if row.covers(op))
    groups = [*(entry.rules for entry in lowerings.by_op.get(op, ())), *(row.rules for row in rows)]
    return list(dict.fromkeys(itertools.chain(lowerings.general_rules, *groups)))


def choose_cases(op: Op, rules: Sequence[SupportRule], count: int, seed: int) -> list[Case]:
    """Return the `count` plainest cases, and one more for each element type and rule that is left.

    A plain case is in float32, changes its input, and breaks few rules. The case for a rule
    breaks as few other rules as possible.
    """
    drawn = dict(enumerate(_valid_cases(op, seed)))
    traits = {
        index: {*case.broken(rules), case.node().inputs[-1].dtype, case.inputs[0].dtype}
        for index, case in drawn.items()
    }
    plainest = sorted(
        drawn, key=lambda i: (torch.float32 not in traits[i], drawn[i].is_identity, len(traits[i]))
    )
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
        # The samplers draw freely, and an operator's type rule or reference semantics raises for
        # operands of the wrong number or type. No target or pass is involved yet.
        with contextlib.suppress(InvalidGraphError, TypeError, RuntimeError):
            if case.inputs and _is_meaningful(case):
                yield case


def _is_meaningful(case: Case) -> bool:
    """Return whether import could produce this case, and its results are all finite."""
    node, results = case.node(), case.expected()
    is_arithmetic = node.arithmetic and not case.op.name.startswith(_BOOLEAN_OPERATORS)
    if is_arithmetic and node.inputs[0].dtype == torch.bool:
        return False
    return all(
        TensorType.of(y) == value.type and y.isfinite().all()
        for y, value in zip(results, node.outputs, strict=True)
    )
