"""Joins the graphs of a method's phases into one, and drops the carried state that nothing reads.

All phases are copied into one graph, the *pool*, in which equal computations become one node. A new
state holds the phase number, and `where` selects by it wherever the phases still differ. The
selection is placed as close to the inputs as possible, so that a layer common to all phases runs
only once.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch.utils import _pytree as pytree

from lowerdeck.frontend.stored_tensors import memory_key
from lowerdeck.ir import (
    Builder,
    Expr,
    Graph,
    Method,
    Node,
    Origin,
    State,
    TensorType,
    Trait,
    Value,
    raw_bytes,
    run_node,
)
from lowerdeck.ir.builder import SMALL_CONSTANT_BYTES
from lowerdeck.ir.nesting import copy_node
from lowerdeck.ir.traversal import ancestors
from lowerdeck.ir.untaken_branches import Branch, predicate_branches

Choices = tuple[Value, ...]
"""One value for each phase."""


@dataclass(frozen=True)
class ImportedTransition:
    """The IR of what one method computes in one phase, and the phase that follows."""

    method: Method
    assigned: Sequence[State]
    """The states whose new values are the graph's last outputs."""
    next_phase: int


def merge_phases(
    transitions: Mapping[str, Sequence[ImportedTransition]],
    carried: Collection[State],
    absent_at_start: Collection[State],
) -> dict[str, Method]:
    """Return one method for each list of transitions, which is indexed by phase.

    A `carried` state is kept only if some result depends on it. `absent_at_start` has the carried
    states that do not exist in phase 0.
    """
    changed = _changed_states(transitions)
    pool, copies = _copy_all(transitions, [state for state in carried if state not in changed])
    phase = State("phase", torch.zeros((), dtype=torch.int32))
    returns_to_start = any(
        transition.next_phase == 0 for row in transitions.values() for transition in row[1:]
    )
    unwritten = () if returns_to_start else absent_at_start
    merged = {name: _MergedMethod(pool, row, phase, unwritten) for name, row in copies.items()}

    live = set(pool.states) - {*carried, phase}
    while True:
        read = {state for each in merged.values() for state in each.states_read(live)}
        if read <= live:
            return {name: each.extract(transitions[name], live) for name, each in merged.items()}
        live |= read


class _Pool:
    """A graph in which no two nodes compute the same value."""

    def __init__(self) -> None:
        self.graph = Graph()
        self.states: dict[State, Value] = {}
        self._constants: dict[Hashable, Value] = {}
        self._nodes: dict[Hashable, Node] = {}
        self._foldable: set[Node] = set()

    def state(self, state: State) -> Value:
        if state not in self.states:
            self.states[state] = Value(TensorType.of(state.initial), name=state.name)
            self.graph.states[self.states[state]] = state
        return self.states[state]

    def constant(self, value: Value) -> Value:
        data = value.data
        assert data is not None
        is_small = data.numel() * data.element_size() <= SMALL_CONSTANT_BYTES
        key = value.type, bytes(raw_bytes(data)) if is_small else memory_key(data)
        return self._constants.setdefault(key, _fresh_copy(value))

    def node(self, like: Node, inputs: Sequence[Value]) -> Node:
        """Return the node that applies the operator of `like` to `inputs`, adding it if new."""
        key = like.op, tuple(inputs), like.attrs.key(), like.output.type
        if key not in self._nodes:
            node = self._nodes[key] = _copy_node(like, inputs, self.graph)
            if all(map(self.is_constant, inputs)) and not (_uses_sizes(node) or node.subgraphs):
                self._foldable.add(node)
        return self._nodes[key]

    def is_constant(self, value: Value) -> bool:
        """Return whether a value depends only on constants."""
        return value.is_constant or value.producer in self._foldable


@dataclass
class _Copy:
    """One transition, copied into the pool."""

    inputs: Sequence[Value]
    next_phase: int
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    updates: dict[Value, Value] = field(default_factory=dict)


def _changed_states(transitions: Mapping[str, Sequence[ImportedTransition]]) -> set[State]:
    """Return the states that some call changes. `self.w = self.w.to(x.device)` changes nothing."""
    changed = set()
    for transition in itertools.chain.from_iterable(transitions.values()):
        graph = transition.method.graph
        pairs = [(graph.states.get(old), new) for old, new in graph.updates.items()]
        pairs += zip(reversed(transition.assigned), reversed(graph.outputs), strict=False)
        changed |= {state for state, new in pairs if state and graph.states.get(new) is not state}
    return changed


def _copy_all(
    transitions: Mapping[str, Sequence[ImportedTransition]], unchanged: Collection[State]
) -> tuple[_Pool, dict[str, list[_Copy]]]:
    """Copy every transition into a new pool, and propagate constant state from phase to phase.

    A state that always holds the same constant in a phase is read as that constant. A cache that
    the first call fills from the weights therefore leaves no state behind.
    """
    varying: set[tuple[int, Value]] = set()
    pool = _Pool()
    inputs = {
        name: [_fresh_copy(value) for value in row[0].method.graph.inputs]
        for name, row in transitions.items()
    }
    constant_at_start = {
        pool.state(state): pool.constant(Value.constant(state.initial, state.name))
        for state in unchanged
    }
    while True:
        copies: dict[str, list[_Copy]] = {name: [] for name in transitions}
        known = {0: constant_at_start}
        conflicts = set()
        # Phases are numbered in the order found, so each one is reached from an earlier one.
        for phase, column in enumerate(zip(*transitions.values(), strict=True)):
            for name, transition in zip(transitions, column, strict=True):
                copy = _copy_transition(pool, transition, inputs[name], known[phase])
                copies[name].append(copy)
                constants = {
                    target: value
                    for target, value in (known[phase] | copy.updates).items()
                    if target in pool.graph.states and pool.is_constant(value)
                    if (transition.next_phase, target) not in varying
                }
                for target, value in known.setdefault(transition.next_phase, constants).items():
                    if constants.get(target) is not value:
                        conflicts.add((transition.next_phase, target))
        if not conflicts:
            return pool, copies
        varying |= conflicts


def _copy_transition(
    pool: _Pool,
    transition: ImportedTransition,
    inputs: Sequence[Value],
    known: Mapping[Value, Value],
) -> _Copy:
    """Copy one transition into the pool. `known` has the states that are constant in its phase."""
    graph, copy = transition.method.graph, _Copy(inputs, transition.next_phase)
    targets = dict(zip(graph.inputs, inputs, strict=True))
    targets |= {value: pool.state(state) for value, state in graph.states.items()}
    values = {old: known.get(new, new) for old, new in targets.items()}
    values |= {value: pool.constant(value) for value in graph.constants()}
    for node in graph:
        copy.nodes.append(pool.node(node, [values[value] for value in node.inputs]))
        values.update(zip(node.outputs, copy.nodes[-1].outputs, strict=True))
    results = [values[value] for value in graph.outputs]
    count = len(results) - len(transition.assigned)
    copy.outputs = results[:count]
    copy.updates = {
        targets[old]: values[new] for old, new in graph.updates.items() if new is not old
    }
    copy.updates |= zip(map(pool.state, transition.assigned), results[count:], strict=True)
    return copy


class _MergedMethod:
    """The results of one method in the pool, each selected by the phase number."""

    def __init__(
        self, pool: _Pool, copies: Sequence[_Copy], phase: State, unwritten: Collection[State]
    ) -> None:
        """Merge a method's `copies`. In phase 0, `unwritten` states have their initial values."""
        self._pool, self._phase, self._unwritten = pool, phase, unwritten
        self._inputs, self._all_phases = copies[0].inputs, frozenset(range(len(copies)))
        self._b = Builder(pool.graph, origin=Origin("state"))
        self._selected: dict[Choices, Value] = {}
        self._phases_of: dict[Node, set[int]] = defaultdict(set)
        for number, copy in enumerate(copies):
            for node in copy.nodes:
                self._phases_of[node].add(number)
        self._checks = [node for node in self._phases_of if node.has_effect]
        self._outputs = list(map(self._select, zip(*(c.outputs for c in copies), strict=True)))
        self._updates = {
            target: self._select(tuple(copy.updates.get(target, target) for copy in copies))
            for target in {target: None for copy in copies for target in copy.updates}
        }
        if any(copy.next_phase != number for number, copy in enumerate(copies)):
            numbers = (self._b.constant(copy.next_phase, torch.int32) for copy in copies)
            self._updates[pool.state(phase)] = self._select(tuple(map(pool.constant, numbers)))

    def states_read(self, live: Collection[State]) -> set[State]:
        """Return the states that the results, or the new values of the `live` states, depend on."""
        values, _ = self._needed(live)
        read = {state for value, state in self._pool.graph.states.items() if value in values}
        has_own_checks = any(self._phases_of[node] != self._all_phases for node in self._checks)
        return read | {self._phase} if has_own_checks else read

    def extract(self, transitions: Sequence[ImportedTransition], live: Collection[State]) -> Method:
        """Copy the method out of the pool into its own graph, with only the `live` states."""
        needed, nodes = self._needed(live)
        graph = Graph(map(_fresh_copy, self._inputs))
        values = dict(zip(self._inputs, graph.inputs, strict=True))
        values |= {value: _fresh_copy(value) for value in needed if value.is_constant}
        names = {
            name: s
            for transition in transitions
            for name, s in transition.method.state_names.items()
            if s in live
        }
        updates = self._live_updates(live)
        held = {*self.states_read(live), *names.values()}
        for state, value in self._pool.states.items():
            if state in held or value in updates or (state is self._phase and state in live):
                values[value] = _fresh_copy(value)
                graph.states[values[value]] = state
                # State that only another method writes must pass through unchanged.
                updates.setdefault(value, value)
        by_phases = defaultdict(list)
        for node in filter(nodes.__contains__, self._pool.graph):
            new = _copy_node(node, [values[value] for value in node.inputs], graph)
            values.update(zip(node.outputs, new.outputs, strict=True))
            if node.has_effect or not self._pool.is_constant(node.output):
                by_phases[frozenset(self._phases_of.get(node, self._all_phases))].append(new)
        graph.set_results(
            [values[value] for value in self._outputs],
            {values[target]: values[value] for target, value in updates.items()},
        )
        by_phases.pop(self._all_phases, None)
        if self._phase in live and by_phases:
            head = Builder(graph, next(iter(graph)), self._b.origin)
            phase = values[self._pool.state(self._phase)]
            branches = [Branch(_is_one_of(head, phase, p), own) for p, own in by_phases.items()]
            predicate_branches(graph, branches)
            graph.erase_unused()
        assumptions = {
            text: None for transition in transitions for text in transition.method.assumptions
        }
        return replace(
            transitions[0].method, graph=graph, state_names=names, assumptions=[*assumptions]
        )

    def _live_updates(self, live: Collection[State]) -> dict[Value, Value]:
        states = self._pool.graph.states
        return {k: v for k, v in self._updates.items() if k not in states or states[k] in live}

    def _needed(self, live: Collection[State]) -> tuple[set[Value], set[Node]]:
        """Return the values and nodes that the outputs, checks and `live` states depend on."""
        results = [*self._outputs, *self._live_updates(live).values()]
        results += [node.output for node in self._checks]
        nodes = ancestors(results)
        return {*results, *(value for node in nodes for value in node.inputs)}, nodes

    def _select(self, choices: Choices) -> Value:
        """Return a value that, in each phase, equals that phase's choice."""
        # An explicit stack is used, because graphs can be deeper than Python's recursion limit.
        pending = [choices]
        while pending:
            top = pending[-1]
            if top in self._selected:
                pending.pop()
            elif common := self._common_choice(top):
                self._selected[top] = common
            elif (operands := self._operands_of_one_operator(top)) is None:
                self._selected[top] = self._where(top)
            elif missing := [each for each in operands if each not in self._selected]:
                pending += missing
            else:
                like = top[0].producer
                assert like
                node = self._pool.node(like, [self._selected[each] for each in operands])
                self._phases_of[node] |= self._all_phases
                self._selected[top] = node.outputs[like.outputs.index(top[0])]
        return self._selected[choices]

    def _common_choice(self, choices: Choices) -> Value | None:
        """Return the one choice that is right in every phase, if there is one.

        If phase 0 uses zeros where later phases read a state that starts as zeros, the state serves
        in phase 0 too.
        """
        first, *later = choices
        if len(set(later)) != 1 or first is later[0]:
            return first if len(set(choices)) == 1 else None
        movements: list[Node] = []
        ours, theirs = self._in_phase_zero(later[0], movements), self._in_phase_zero(first, [])
        if ours is None or theirs is None or not torch.equal(ours, theirs):
            return None
        for node in movements:
            self._phases_of[node] |= self._all_phases
        return later[0]

    def _in_phase_zero(self, value: Value, movements: list[Node]) -> torch.Tensor | None:
        """Evaluate a value in phase 0, if it only rearranges constants and unwritten states.

        The nodes that rearrange them are appended to `movements`.
        """
        node = value.producer
        if node is None:
            state = self._pool.graph.states.get(value)
            return state.initial if state and state in self._unwritten else value.data
        if Trait.MOVEMENT not in node.op.traits or _uses_sizes(node):
            return None
        movements.append(node)
        operands = []
        for operand in node.inputs:
            if (data := self._in_phase_zero(operand, movements)) is None:
                return None
            operands.append(data)
        return run_node(node, operands)[node.outputs.index(value)]

    def _operands_of_one_operator(self, choices: Choices) -> list[Choices] | None:
        """Return each operand's choices, if all phases apply one operator with the same weights."""
        nodes = [value.producer for value in choices if value.producer]
        signatures = {
            (node.op, node.attrs.key(), node.outputs.index(value), *(x.type for x in node.inputs))
            for node, value in zip(nodes, choices, strict=False)
            if value in node.outputs
        }
        if len(nodes) < len(choices) or len(signatures) > 1:
            return None
        operands = list(zip(*(node.inputs for node in nodes), strict=True))
        has_other_weights = Trait.ELEMENTWISE not in nodes[0].op.traits and any(
            len(set(each)) > 1 and all(map(self._pool.is_constant, each)) for each in operands
        )
        return None if has_other_weights else operands

    def _where(self, choices: Choices) -> Value:
        """Select among the choices by the phase number. The most common one needs no test."""
        phases = defaultdict(list)
        for number, value in enumerate(choices):
            phases[value].append(number)
        *others, result = sorted(phases, key=lambda value: len(phases[value]))
        for value in others:
            is_chosen = _is_one_of(self._b, self._pool.state(self._phase), phases[value])
            result = self._b.where(is_chosen, value, result)
        return result


def _is_one_of(b: Builder, phase: Value, numbers: Iterable[int]) -> Value:
    tests = [b.equal(phase, number) for number in sorted(numbers)]
    return functools.reduce(b.logical_or, tests)


def _fresh_copy(value: Value) -> Value:
    """Return a value with the same type, data and name, but with no producer and no users."""
    return Value(value.type, data=value.data, name=value.name)


def _copy_node(node: Node, inputs: Sequence[Value], graph: Graph) -> Node:
    new = copy_node(node, inputs)
    graph.insert(new, graph.end)
    return new


def _uses_sizes(node: Node) -> bool:
    attributes = pytree.tree_leaves(list(vars(node.attrs).values()))
    is_static = all(value.type.is_static for value in node.outputs)
    return not is_static or any(isinstance(attribute, Expr) for attribute in attributes)
