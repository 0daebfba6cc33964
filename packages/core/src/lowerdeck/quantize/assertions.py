"""Keeps a model's assertions in a quantized graph, without letting rounding break them.

Each comparison of floats that decides a check is rewritten to compare a variable with a constant
limit. The limit is then loosened by as much as quantization is seen to move that variable.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Graph, Node, State, Trait, Value, ops, run_graph, run_node
from lowerdeck.ir.dims import Bindings
from lowerdeck.ir.inference import selects
from lowerdeck.ir.interpreter import to_real, to_stored
from lowerdeck.ir.nesting import inner_inputs
from lowerdeck.ir.op import Op
from lowerdeck.passes import uniform
from lowerdeck.passes.checks import nodes_for_checks
from lowerdeck.quantize.calibration.ranges import Ranges
from lowerdeck.quantize.rebuilding import Rebuilder
from lowerdeck.quantize.selection import Selection, is_float32

_ORDERS = (ops.less, ops.less_equal)
_EQUALITIES = (ops.equal, ops.not_equal)
_INCREASING = (ops.check, ops.logical_and, ops.logical_or, ops.cast, ops.add, ops.sum)
_KEEP_EXTREMES = (ops.amax, ops.amin, ops.max_pool, ops.abs, ops.neg)

_GROWTH_OF_SHARED_RANGE = 0.5
"""By how many times its span a range may grow to hold a limit, if the model's results read it."""
_GROWTH_OF_CHECK_RANGE = 16.0
"""By how many times its span a range may grow to hold a limit, if only checks read it."""


@dataclass(frozen=True)
class _Comparison:
    node: Node
    """A `less` or `less_equal` of a variable and a constant, which no other node reads."""
    variable_side: int
    should_hold: bool
    """Whether the check passes more easily when the comparison is true."""

    @property
    def variable(self) -> Value:
        return self.node.inputs[self.variable_side]

    @property
    def limit(self) -> Value:
        return self.node.inputs[1 - self.variable_side]


class Assertions:
    """The comparisons of floats that decide a graph's checks."""

    def __init__(self, graph: Graph) -> None:
        """Give each check private copies of its comparisons, so that their limits can change."""
        self._comparisons: list[_Comparison] = []
        self.check_only_nodes: set[Node] = set()
        """The checks, and the nodes whose results lead nowhere else."""
        self._operands: dict[Value, Value] = {}
        for each in graph.all_graphs():
            self._copy_conditions(each)
            if self._comparisons:
                each.erase_unused()
            self.check_only_nodes |= nodes_for_checks(each)
            for node in each:
                self._operands |= {inner: x for x in node.inputs for inner in inner_inputs(x)}

    @property
    def compares_floats(self) -> bool:
        return bool(self._comparisons)

    def widen_ranges(self, ranges: Ranges, selection: Selection) -> None:
        """Extend ranges past each limit, so that a violation is not clipped into passing."""
        for comparison in self._comparisons:
            reader, value = comparison.node, comparison.variable
            limits = {uniform(comparison.limit) or 0.0}
            while True:
                while value in self._operands:
                    ranges.extend_past(value, limits, _GROWTH_OF_SHARED_RANGE)
                    value = self._operands[value]
                is_quantized = value in selection.boundary or value.producer in selection.static
                if is_quantized or reader in selection.static:
                    is_for_checks = self.check_only_nodes.issuperset(value.users)
                    growth = _GROWTH_OF_CHECK_RANGE if is_for_checks else _GROWTH_OF_SHARED_RANGE
                    ranges.extend_past(value, limits, growth)
                if not value.producer or not _keeps_extremes(value.producer):
                    break
                reader, value = value.producer, value.producer.inputs[0]
                if reader.op in (ops.abs, ops.neg):
                    limits = limits | {-limit for limit in limits}

    def loosen_limits(
        self, exact: Rebuilder, quantized: Rebuilder, calls: Sequence[Sequence[torch.Tensor]]
    ) -> None:
        """Loosen each limit by the noise between a float and a quantized copy of the graph."""
        _, expected = self._measure(exact, calls)
        variables, actual = self._measure(quantized, calls)
        for index, (comparison, variable) in enumerate(
            zip(self._comparisons, variables, strict=True)
        ):
            pairs = zip(expected, actual, strict=False)
            errors = [
                _errors(variable, wanted, found)
                for exact_call, quantized_call in pairs
                for wanted, found in zip(exact_call[index], quantized_call[index], strict=False)
                if wanted.shape == found.shape
            ]
            slack = _largest_likely(torch.cat([torch.empty(0), *errors]))
            slack += max(self._scales(comparison.variable, quantized), default=0.0)
            if variable.quant and variable.quant.is_per_tensor:
                slack += float(variable.quant.scale)
            is_upper_limit = (comparison.variable_side == 0) == comparison.should_hold
            limit = comparison.limit
            assert limit.data is not None
            limit.data = limit.data + (slack if is_upper_limit else -slack)

    def _measure(
        self, rebuilder: Rebuilder, calls: Sequence[Sequence[torch.Tensor]]
    ) -> tuple[list[Value], list[list[list[torch.Tensor]]]]:
        """Rebuild the graph. Return each comparison's variable, and its floats in each call.

        In one call, a variable in a branch or a loop may have any number of tensors.
        """
        graph = rebuilder.run()
        variables = [rebuilder.operand(c.node, c.variable_side) for c in self._comparisons]
        graph.set_results([], graph.updates)
        graph.erase_unused()
        read: dict[Value, dict[int, torch.Tensor]] = {}

        def evaluate(
            node: Node, operands: Sequence[torch.Tensor], bindings: Bindings
        ) -> list[torch.Tensor]:
            for x, tensor in zip(node.inputs, operands, strict=True):
                if x in read:
                    read[x][id(tensor)] = tensor
            return (
                [torch.tensor(True)] if node.op is ops.check else run_node(node, operands, bindings)
            )

        state: dict[State, torch.Tensor] = {}
        seen = []
        # Without calibration data the calls are the examples, on which the model may fail.
        with contextlib.suppress(IndexError, RuntimeError):
            for call in calls:
                read = {x: {} for x in variables}
                inputs = [
                    to_stored(x.type, t.clone()) for x, t in zip(graph.inputs, call, strict=True)
                ]
                run_graph(graph, inputs, state, evaluate=evaluate)
                seen.append([[to_real(x.type, t) for t in read[x].values()] for x in variables])
        return variables, seen

    def _scales(self, variable: Value, quantized: Rebuilder) -> Iterator[float]:
        """Yield the scales of the quantized values from which a check computes a variable."""
        pending, seen = [variable], set()
        while pending:
            value = pending.pop()
            if value in seen or not is_float32(value) or value.is_constant:
                continue
            seen.add(value)
            if (quant := quantized.quantization(value)) and quant.is_per_tensor:
                yield float(quant.scale)
            if value.producer and value.producer in self.check_only_nodes:
                pending += value.producer.inputs

    def _copy_conditions(self, graph: Graph) -> None:
        """Compute each check's condition again from new comparisons, if floats decide it."""
        nodes = list(graph)
        # For each boolean or count, True if a check wants it high, and False if one wants it low.
        wanted_outcomes: dict[Value, set[bool]] = defaultdict(set)
        for node in reversed(nodes):
            wanted = {True} if node.op is ops.check else wanted_outcomes.get(node.output, set())
            for should_hold in wanted:
                for x, rises in zip(node.inputs, _directions(node), strict=True):
                    if rises is not None:
                        wanted_outcomes[x].add(should_hold == rises)
        copies: dict[tuple[Value, bool], Value] = {}
        for node in nodes:
            if node.op is ops.check:
                (condition,) = node.inputs
                graph.replace_uses(condition, copies.get((condition, True), condition), [node])
            for should_hold in sorted(wanted_outcomes.get(node.output, ())):
                b = Builder.at(graph, node)
                operands = tuple(
                    x if rises is None else copies.get((x, should_hold == rises), x)
                    for x, rises in zip(node.inputs, _directions(node), strict=True)
                )
                if operands != node.inputs:
                    copies[node.output, should_hold] = b.like(node, *operands)
                elif any(map(is_float32, operands)):
                    copy = self._copy_comparison(b, node, should_hold)
                    copies[node.output, should_hold] = copy or node.output

    def _copy_comparison(self, b: Builder, node: Node, should_hold: bool) -> Value | None:
        if node.op is ops.cast and node.output.dtype == torch.bool:
            return self._compare(b, ops.less, 0.0, b.abs(node.inputs[0]), should_hold)
        if node.op not in (*_ORDERS, *_EQUALITIES):
            return None
        left, right = node.inputs
        limits = [uniform(x) if x.is_constant else None for x in node.inputs]
        # A test for NaN or infinity needs no slack, since rounding produces neither.
        if left is right or any(limit is not None and math.isinf(limit) for limit in limits):
            return None
        if node.op in _ORDERS and limits[0] is not None and right.shape == node.output.shape:
            return self._compare(b, node.op, limits[0], right, should_hold)
        if node.op in _ORDERS and limits[1] is not None and left.shape == node.output.shape:
            return self._compare(b, node.op, left, limits[1], should_hold)
        if node.op is ops.not_equal:
            return b.logical_not(self._compare_gap(b, ops.equal, left, right, not should_hold))
        return self._compare_gap(b, node.op, left, right, should_hold)

    def _compare_gap(
        self, b: Builder, op: Op, left: Value, right: Value, should_hold: bool
    ) -> Value:
        gap = b.abs(b.sub(left, right)) if op is ops.equal else b.sub(left, right)
        result = self._compare(
            b, ops.less if op is ops.less else ops.less_equal, gap, 0.0, should_hold
        )
        # Two equal infinities have no gap to measure.
        may_be_equal = should_hold and op is not ops.less and uniform(right) is None
        return b.logical_or(result, b.equal(left, right)) if may_be_equal else result

    def _compare(
        self, b: Builder, op: Op, left: Value | float, right: Value | float, should_hold: bool
    ) -> Value:
        result = b.apply(op, left, right)
        if result.producer:
            variable_side = 0 if isinstance(left, Value) else 1
            self._comparisons.append(_Comparison(result.producer, variable_side, should_hold))
        return result


def _directions(node: Node) -> list[bool | None]:
    """Return for each operand whether the result rises with it, or None if it may also fall."""
    if any(map(is_float32, node.inputs)):
        return [None] * len(node.inputs)
    if node.op is ops.logical_not:
        return [False]
    if node.op in _ORDERS:
        return [False, True]
    if node.op in _EQUALITIES and uniform(node.inputs[1]) == 0:
        return [node.op is ops.not_equal, None]
    if node.op is ops.where:
        return [None, True, True]
    if node.op in _INCREASING or (selects(node.op) and node.op not in (ops.take, ops.put)):
        return [True] * len(node.inputs)
    return [None] * len(node.inputs)


def _keeps_extremes(node: Node) -> bool:
    is_movement = Trait.MOVEMENT in node.op.traits and bool(node.inputs)
    return is_movement or node.op in _KEEP_EXTREMES


def _errors(variable: Value, expected: torch.Tensor, actual: torch.Tensor) -> torch.Tensor:
    """Return each element's rounding error. Clipping is ignored, as the range covers the limit."""
    if variable.quant and variable.quant.is_per_tensor:
        low, high = variable.quant.dequantize(torch.tensor(variable.quant.limits))
        expected = expected.clamp(low, high)
    errors = (actual - expected).abs().flatten()
    return errors[errors.isfinite()]


def _largest_likely(errors: torch.Tensor) -> float:
    """Estimate the largest error at run time, with a margin that is wider for fewer samples."""
    return float(errors.max()) * (2 + 16 / math.sqrt(len(errors))) if len(errors) else 0.0
