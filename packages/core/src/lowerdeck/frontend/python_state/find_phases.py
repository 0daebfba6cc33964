"""Finds the state that a model keeps in Python, which a single export would freeze.

A *phase* is one configuration of the model's Python objects: which attributes are None, how long
its lists are, the values of its flags, the shapes of its tensors. Each method is traced in each
phase that calls can reach. Most models have one phase, and one whose state starts as None has two.

Assigned tensors are carried from call to call. An attribute that keeps changing would make phases
without end, so a number becomes a symbol that is carried too, and anything else is hidden from the
model to show that it is never read. Where that fails, it counts toward the limit on phases.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.capture.export import Examples
from lowerdeck.frontend.python_state import objects
from lowerdeck.frontend.python_state.model_copy import Replica
from lowerdeck.frontend.python_state.snapshot import DYNAMIC, Snapshot
from lowerdeck.frontend.python_state.trace_call import (
    NUMBER_TYPES,
    Call,
    CarriedNumber,
    WriteOnly,
    marker_of,
    trace_call,
)
from lowerdeck.frontend.stored_tensors import Placement, is_dense, placement

MAX_PHASES = 12
"""Each phase costs an export, and the file computes whatever differs between phases in all."""

_VALUES_OF_A_COUNTER = 3
# Products with larger factors would soon pass int64, where Python's integers do not wrap.
_LARGEST_FACTOR = 2**32
_WAY_OUT = (
    "Keep state in buffers of a fixed shape (`register_buffer`), and use tensor operators on them: "
    "`torch.where` for a branch, `table[position + torch.arange(n)]` for a slice. Or pass the "
    "state in and out as arguments."
)


@dataclass(frozen=True)
class Step:
    """What one method does in one phase."""

    program: ExportedProgram
    assigned: Sequence[Placement] = ()
    """The carried tensors whose new values the program returns after the model's results."""
    next_phase: int = 0

    @property
    def result_structure(self) -> pytree.TreeSpec:
        """How the model's own results are nested."""
        structure: pytree.TreeSpec = self.program.call_spec.out_spec
        return structure.children()[0] if self.assigned else structure


@dataclass
class Behaviour:
    """All that a replica's methods do."""

    steps: dict[str, list[Step]]
    """For each method, by phase. Calls start in phase 0."""
    carried: dict[Placement, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """The name and the initial value of each tensor that stands for assigned state."""
    made_later: set[Placement] = field(default_factory=set)
    """The carried tensors that phase 0 lacks, whose initial values are never read."""
    must_not_be_written: dict[Placement, str] = field(default_factory=dict)
    """The error to raise if a tensor turns out to be written in place."""
    must_be_constant: dict[Placement, str] = field(default_factory=dict)
    """The error to raise if a tensor turns out to be state of any kind."""
    differences: str = ""
    """The error to raise if the phases' inputs or results differ in type."""
    unless_a_cache: str = ""
    """The error to raise unless what calls leave behind only saves later calls some work."""


@dataclass
class _Phase:
    snapshot: Snapshot
    descriptions: dict[str, Hashable]
    tensors: dict[str, torch.Tensor]
    """The real tensor for each tensor and carried number."""
    hidden: dict[str, type]


class _StartAgain(Exception):  # noqa: N818  (it is no error)
    """An attribute is now treated in another way, so the traces so far are of no use."""


class _DynamicStateError(UnsupportedError):
    """The model reads state whose shape or Python value is known only at run time."""


class Explorer:
    """Traces a replica's methods in all their phases."""

    def __init__(
        self,
        replica: Replica,
        arguments: Mapping[str, tuple[Examples, Any]],
        check_import: Callable[[ExportedProgram], None],
        in_method: Callable[[str, LowerdeckError], LowerdeckError],
    ) -> None:
        """`arguments` has each method's examples and dynamic shapes.

        `check_import` raises for a program that cannot be compiled, and `in_method` adds a
        method's name to an error.
        """
        self._replica, self._arguments = replica, arguments
        self._check_import, self._in_method = check_import, in_method
        self._generalized: set[str] = set()
        self._kept_exact: set[str] = set()
        self._given_own_memory: set[str] = set()
        self._first_steps: dict[str, list[Step]] = {}
        self._phases: list[_Phase] = []
        self._stand_ins: dict[Hashable, torch.Tensor] = {}
        self._behaviour = Behaviour({})

    def explore(self) -> Behaviour:
        with self._replica.borrowed():
            while True:
                try:
                    return self._trace_all_phases()
                except _StartAgain:
                    continue
                except _DynamicStateError as error:
                    return self._as_cache(str(error))

    def _trace_all_phases(self) -> Behaviour:
        self._stand_ins = {}
        self._behaviour = Behaviour({name: [] for name in self._arguments})
        self._phases = [self._first_phase()]
        for phase in self._phases:
            for method, steps in self._behaviour.steps.items():
                steps.append(self._step(method, phase))
        if len(self._phases) > 1:
            self._behaviour.differences = self._refusal(
                self._most_varied(), "changes the shapes or types of the results from call to call"
            )
        return self._behaviour

    def _as_cache(self, refusal: str) -> Behaviour:
        """Every call as the first, which is right if the state is a table rebuilt by size."""
        steps = {}
        for method, arguments in self._arguments.items():
            self._replica.initial.restore(copy=True)
            steps[method] = [Step(trace_call(self._replica, method, *arguments, _none).program)]
        return Behaviour(steps, unless_a_cache=refusal)

    def _first_phase(self) -> _Phase:
        initial = self._replica.initial
        phase = self._describe(initial)
        for name in self._carriable(initial):
            item = initial.items[name]
            if not isinstance(item, torch.Tensor):
                item = torch.tensor(item, dtype=NUMBER_TYPES[type(item)])
            elif name in self._given_own_memory:
                self._forbid_writes(name, item)
                item = objects.like(item, item.detach().clone())
                self._forbid_writes(name, item)
            phase.tensors[name] = self._stand_ins[name, phase.descriptions[name]] = item
        return phase

    def _step(self, method: str, phase: _Phase) -> Step:
        call = self._trace(method, phase)
        if dynamic := [
            n for n, d in self._describe(call.after).descriptions.items() if d == DYNAMIC
        ]:
            self._generalize(dynamic)
            reason = (
                "has a shape or a value that is known only at run time, and later calls read it"
            )
            raise _DynamicStateError(self._refusal(dynamic[0], reason))
        self._separate_assigned(call.assigned)
        following = self._describe(call.after)
        for name in self._carriable(call.after):
            following.tensors[name] = (
                self._stand_in(name, following.descriptions[name], call.after.items[name])
                if name in call.assigned
                or phase.descriptions.get(name) != following.descriptions[name]
                else phase.tensors[name]
            )
        for name in call.aliased & following.tensors.keys():
            self._forbid_writes(name, following.tensors[name])
        for name, tensor in phase.tensors.items():
            if any(tensor is read for read in call.read_in_python):
                reason = "is state, and its elements are read into Python"
                self._behaviour.must_be_constant[placement(tensor)] = self._refusal(name, reason)
        assigned = {placement(following.tensors[name]): name for name in call.assigned}
        for key, name in assigned.items():
            self._behaviour.carried[key] = name.removeprefix("self."), following.tensors[name]
        return Step(call.program, list(assigned), self._number_of(following))

    def _trace(self, method: str, phase: _Phase) -> Call:
        numbers = {
            name: CarriedNumber(tensor)
            for name, tensor in phase.tensors.items()
            if not isinstance(phase.snapshot.items[name], torch.Tensor)
        }
        hidden = {name: WriteOnly(cls) for name, cls in phase.hidden.items()}
        phase.snapshot.restore({**phase.tensors, **numbers, **hidden}, copy=True)
        try:
            call = trace_call(self._replica, method, *self._arguments[method], self._carriable)
            if numbers:
                self._check_import(call.program)
        except LowerdeckError as error:
            read = [name for name, marker in hidden.items() if marker.was_read]
            named = [name for name, number in numbers.items() if f"{number.symbol} " in str(error)]
            self._keep_exact(read or named or [*numbers, *hidden])
            if phase is self._phases[0]:
                raise self._in_method(method, error) from error.__cause__
            refusal = self._refusal(self._most_varied(), "changes, and then a later call fails")
            raise self._in_method(method, UnsupportedError(f"{refusal}\n{error}")) from error
        self._keep_exact([name for name, marker in hidden.items() if marker.was_read])
        self._keep_exact([name for name in call.assigned if _may_overflow(call.after.items[name])])
        return call

    def _hidden(self, snapshot: Snapshot) -> dict[str, type]:
        """The class of each item that the model is not allowed to read."""
        hidden = {}
        for name, item in snapshot.items.items():
            if marker := marker_of(item):
                hidden[name] = marker.cls
            elif name in self._generalized and item is not None and type(item) not in NUMBER_TYPES:
                hidden[name] = torch.Tensor if isinstance(item, torch.Tensor) else type(item)
        return hidden

    def _carriable(self, snapshot: Snapshot) -> list[str]:
        """The names of the tensors, and of the numbers that are symbols."""
        hidden = self._hidden(snapshot)
        return [
            name
            for name in snapshot.names_outside(hidden)
            if name not in hidden
            if issubclass(cls := type(snapshot.items[name]), torch.Tensor)
            or (name in self._generalized and cls in NUMBER_TYPES)
        ]

    def _describe(self, snapshot: Snapshot) -> _Phase:
        """The phase that a snapshot is in, as yet without its tensors."""
        hidden = self._hidden(snapshot)
        descriptions = {
            name: snapshot.descriptions[name] for name in snapshot.names_outside(hidden)
        }
        for name in self._generalized & descriptions.keys():
            if dtype := NUMBER_TYPES.get(type(snapshot.items[name])):
                descriptions[name] = dtype
        hidden = {name: cls for name, cls in hidden.items() if name in descriptions}
        return _Phase(snapshot, descriptions | hidden, {}, hidden)

    def _stand_in(self, name: str, description: Hashable, item: Any) -> torch.Tensor:
        """The real tensor that later traces find in place of an assigned tensor or number."""
        if (name, description) not in self._stand_ins:
            if isinstance(item, torch.Tensor):
                tensor = torch.zeros(tuple(item.shape), dtype=item.dtype)
                if isinstance(item, torch.nn.Parameter):
                    tensor = torch.nn.Parameter(tensor, requires_grad=False)
            else:
                tensor = torch.zeros((), dtype=NUMBER_TYPES[type(item)])
            self._stand_ins[name, description] = tensor
            self._behaviour.made_later.add(placement(tensor))
        return self._stand_ins[name, description]

    def _number_of(self, phase: _Phase) -> int:
        """The position of a phase among those known, to which a new one is added."""
        for number, known in enumerate(self._phases):
            if known.descriptions == phase.descriptions:
                return number
        self._phases.append(phase)
        counts = self._count_values()
        self._generalize(
            [
                name
                for name, count in counts.items()
                if count >= _VALUES_OF_A_COUNTER
                and not _is_structure(phase.snapshot.items.get(name))
            ]
        )
        if len(self._phases) > MAX_PHASES:
            reason = f"is read, and is still changing after {MAX_PHASES} calls"
            raise UnsupportedError(self._refusal(self._most_varied(), reason))
        return len(self._phases) - 1

    def _count_values(self) -> Counter[str]:
        """In how many different ways the known phases describe each item."""
        pairs = {pair: None for phase in self._phases for pair in phase.descriptions.items()}
        return Counter(name for name, _ in pairs)

    def _most_varied(self) -> str:
        counts, first = self._count_values(), self._phases[0]
        for name in counts.keys() - first.descriptions.keys():
            counts[name] += 1
        return max(
            counts, key=lambda n: (counts[n], not _is_structure(first.snapshot.items.get(n)))
        )

    def _generalize(self, names: Sequence[str]) -> None:
        if new := set(names) - self._generalized - self._kept_exact:
            self._generalized |= new
            raise _StartAgain

    def _keep_exact(self, names: Sequence[str]) -> None:
        if failed := self._generalized.intersection(names):
            self._generalized -= failed
            self._kept_exact |= failed
            raise _StartAgain

    def _separate_assigned(self, names: Sequence[str]) -> None:
        """State is known by its memory, so a tensor that is assigned must start with its own."""
        if not names:
            return
        storages = {
            name: tensor.untyped_storage().data_ptr()
            for name, tensor in self._phases[0].tensors.items()
            if is_dense(tensor) and tensor.numel()
        }
        sharers = Counter(storages.values())
        if shared := {name for name in names if name in storages and sharers[storages[name]] > 1}:
            self._given_own_memory |= shared
            raise _StartAgain

    def _forbid_writes(self, name: str, tensor: torch.Tensor) -> None:
        self._behaviour.must_not_be_written[placement(tensor)] = self._refusal(
            name,
            "shares its memory with another attribute, and is both assigned and written in place",
            "Assign a `.clone()`, or use operators that return new tensors.",
        )

    def _refusal(self, name: str, reason: str, way_out: str = _WAY_OUT) -> str:
        frame = self._replica.code.line_that_changes(name)
        place = [f"  {frame}: {frame.code}"] if frame else []
        return "\n".join(
            [f"The model's state cannot be compiled: `{name}` {reason}.", *place, f"  {way_out}"]
        )


def _none(snapshot: Snapshot) -> list[str]:
    return []


def _is_structure(item: Any) -> bool:
    """Whether an item is a module or a plain object, whose attributes are judged one by one."""
    is_holder = objects.kind_of(type(item)) is objects.Kind.HOLDER
    return is_holder and not isinstance(item, objects.CONTAINERS)


def _may_overflow(number: Any) -> bool:
    if not isinstance(number, torch.SymInt):
        return False
    terms = [number.node.expr]
    for term in terms:
        terms += term.args
    return any((term.is_Integer and abs(term) >= _LARGEST_FACTOR) or term.is_Pow for term in terms)
