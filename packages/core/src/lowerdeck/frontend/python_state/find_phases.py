"""Traces each method in every configuration of the model's Python objects that calls can reach.

A *phase* is one such configuration: which attributes are None, the lengths of lists, the values of
flags and the shapes of tensors. Most models have one phase, and a model whose state starts as None
has two. A tensor that a call assigns is *carried*: it becomes state in the compiled file.

An attribute that changes on every call would give endless phases, so it is *generalized*. A number
becomes a symbol, which is carried like a tensor. Anything else is replaced by a write-only
placeholder, to prove that the model never reads it. If the model cannot be traced that way, the
attribute keeps its exact values, and counts toward the limit on phases.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.frontend.aten.registry import Converter
from lowerdeck.frontend.capture.export import Examples
from lowerdeck.frontend.python_state import objects
from lowerdeck.frontend.python_state.model_copy import ModelCopy
from lowerdeck.frontend.python_state.snapshot import DYNAMIC, Snapshot
from lowerdeck.frontend.python_state.trace_call import (
    NUMBER_TYPES,
    Call,
    CarriedNumber,
    WriteOnly,
    placeholder_of,
    trace_call,
)
from lowerdeck.frontend.stored_tensors import MemoryKey, is_dense, memory_key
from lowerdeck.ir.data_sizes import size_definitions
from lowerdeck.ir.traversal import ancestors

MAX_PHASES = 12
"""Each phase costs one export, and every call computes the operators of all phases."""

_VALUES_OF_A_COUNTER = 3
"""An attribute that takes this many different values is generalized."""
# Multiplying by a larger factor on each call would soon overflow int64, unlike a Python integer.
_LARGEST_FACTOR = 2**32
_ADVICE = (
    "Keep state in buffers of a fixed shape (`register_buffer`), and use tensor operators on them: "
    "`torch.where` for a branch, `table[position + torch.arange(n)]` for a slice. Or pass the "
    "state in and out as arguments."
)


@dataclass(frozen=True)
class Transition:
    """What one method computes in one phase, and the phase that it leaves the model in."""

    program: ExportedProgram
    assigned: Sequence[MemoryKey] = ()
    """The carried tensors whose new values the program returns after the model's results."""
    next_phase: int = 0

    @property
    def result_structure(self) -> pytree.TreeSpec:
        """The pytree structure of the model's own results, without the assigned state."""
        structure: pytree.TreeSpec = self.program.call_spec.out_spec
        return structure.children()[0] if self.assigned else structure


@dataclass
class TracedModel:
    """The transitions of all methods, the state that they carry, and the checks left for import."""

    transitions: dict[str, list[Transition]]
    """For each method, its transition from each phase. Calls start in phase 0."""
    carried: dict[MemoryKey, tuple[str, torch.Tensor]] = field(default_factory=dict)
    """The name and the initial value of each carried tensor or number."""
    absent_at_start: set[MemoryKey] = field(default_factory=set)
    """The carried tensors that phase 0 lacks, whose initial values are never read."""
    error_if_written: dict[MemoryKey, str] = field(default_factory=dict)
    """The error to raise if a tensor turns out to be written in place."""
    error_if_state: dict[MemoryKey, str] = field(default_factory=dict)
    """The error to raise if a tensor turns out to be state of any kind."""
    error_if_signatures_differ: str = ""
    """The error to raise if a method's inputs or results have other types in another phase."""
    error_unless_cache: str = ""
    """The error to raise unless the state is only a cache, which does not change any result."""


@dataclass
class _Phase:
    snapshot: Snapshot
    descriptions: dict[str, Hashable]
    tensors: dict[str, torch.Tensor]
    """The real tensor that holds each tensor attribute and each carried number."""
    hidden: dict[str, type]
    """The class of each item that is replaced by a write-only placeholder."""


class _StartAgain(Exception):  # noqa: N818  (it is no error)
    """Raised when an attribute's treatment changes, which invalidates the traces so far."""


class _DynamicStateError(UnsupportedError):
    """The model reads state whose shape or Python value is known only at run time."""


class PhaseFinder:
    """Finds the phases of a model, and traces each of its methods in each phase."""

    def __init__(
        self,
        model_copy: ModelCopy,
        arguments: Mapping[str, tuple[Examples, Any]],
        converters: Mapping[str, Converter],
        in_method: Callable[[str, LowerdeckError], LowerdeckError],
    ) -> None:
        """Prepare to trace each method on its `arguments`: its examples and dynamic shapes.

        `in_method` adds a method's name to an error.
        """
        self._model_copy, self._arguments = model_copy, arguments
        self._converters, self._in_method = converters, in_method
        self._generalized: set[str] = set()
        self._kept_exact: set[str] = set()
        # The assigned tensors that shared memory with others, and are traced with a copy.
        self._unshared: set[str] = set()
        self._phases: list[_Phase] = []
        self._stand_ins: dict[Hashable, torch.Tensor] = {}
        self._traced = TracedModel({})

    def find(self) -> TracedModel:
        with self._model_copy.undoing_changes():
            while True:
                try:
                    return self._trace_all_phases()
                except _StartAgain:
                    continue
                except _DynamicStateError as error:
                    return self._as_cache(str(error))

    def _trace_all_phases(self) -> TracedModel:
        self._stand_ins = {}
        self._traced = TracedModel({name: [] for name in self._arguments})
        self._phases = [self._first_phase()]
        for phase in self._phases:
            for method, transitions in self._traced.transitions.items():
                transitions.append(self._transition(method, phase))
        if len(self._phases) > 1:
            self._traced.error_if_signatures_differ = self._refusal(
                self._most_varied(), "changes the shapes or types of the results from call to call"
            )
        return self._traced

    def _as_cache(self, refusal: str) -> TracedModel:
        """Trace only each method's first call, which is right if the state is a cache by size."""
        transitions = {}
        for method, arguments in self._arguments.items():
            self._model_copy.initial.restore(copy=True)
            transitions[method] = [
                Transition(trace_call(self._model_copy, method, *arguments, lambda _: []).program)
            ]
        return TracedModel(transitions, error_unless_cache=refusal)

    def _first_phase(self) -> _Phase:
        initial = self._model_copy.initial
        phase = self._describe(initial)
        for name in self._carriable(initial):
            item = initial.items[name]
            if not isinstance(item, torch.Tensor):
                item = torch.tensor(item, dtype=NUMBER_TYPES[type(item)])
            elif name in self._unshared:
                self._forbid_writes(name, item)
                item = objects.with_attributes_of(item, item.detach().clone())
                self._forbid_writes(name, item)
            phase.tensors[name] = self._stand_ins[name, phase.descriptions[name]] = item
        return phase

    def _transition(self, method: str, phase: _Phase) -> Transition:
        """Trace a method in one phase, and record the phase that follows."""
        call = self._trace(method, phase)
        following = self._describe(call.after)
        if dynamic := [name for name, each in following.descriptions.items() if each == DYNAMIC]:
            self._generalize(dynamic)
            reason = (
                "has a shape or a value that is known only at run time, and later calls read it"
            )
            raise _DynamicStateError(self._refusal(dynamic[0], reason))
        self._separate_assigned(call.assigned)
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
                self._traced.error_if_state[memory_key(tensor)] = self._refusal(name, reason)
        assigned = {memory_key(following.tensors[name]): name for name in call.assigned}
        for key, name in assigned.items():
            self._traced.carried[key] = name.removeprefix("self."), following.tensors[name]
        return Transition(call.program, list(assigned), self._number_of(following))

    def _trace(self, method: str, phase: _Phase) -> Call:
        """Export one call. If a generalized attribute makes it fail, keep that one exact."""
        numbers = {
            name: CarriedNumber(tensor)
            for name, tensor in phase.tensors.items()
            if not isinstance(phase.snapshot.items[name], torch.Tensor)
        }
        hidden = {name: WriteOnly(cls) for name, cls in phase.hidden.items()}
        phase.snapshot.restore({**phase.tensors, **numbers, **hidden}, copy=True)
        try:
            call = trace_call(self._model_copy, method, *self._arguments[method], self._carriable)
            if numbers:
                _require_static_sizes(call.program, self._converters)
        except LowerdeckError as error:
            read = [name for name, placeholder in hidden.items() if placeholder.was_read]
            named = [name for name, number in numbers.items() if f"{number.symbol} " in str(error)]
            self._keep_exact(read or named or [*numbers, *hidden])
            if phase is self._phases[0]:
                raise self._in_method(method, error) from error.__cause__
            refusal = self._refusal(self._most_varied(), "changes, and then a later call fails")
            raise self._in_method(method, UnsupportedError(f"{refusal}\n{error}")) from error
        self._keep_exact([name for name, placeholder in hidden.items() if placeholder.was_read])
        self._keep_exact([name for name in call.assigned if _may_overflow(call.after.items[name])])
        return call

    def _hidden(self, snapshot: Snapshot) -> dict[str, type]:
        """Return the class of each item that the model is not allowed to read."""
        hidden = {}
        for name, item in snapshot.items.items():
            if placeholder := placeholder_of(item):
                hidden[name] = placeholder.cls
            elif name in self._generalized and item is not None and type(item) not in NUMBER_TYPES:
                hidden[name] = torch.Tensor if isinstance(item, torch.Tensor) else type(item)
        return hidden

    def _carriable(self, snapshot: Snapshot) -> list[str]:
        """Return the names of the items that can be carried: tensors and generalized numbers."""
        hidden = self._hidden(snapshot)
        return [
            name
            for name in snapshot.names_outside(hidden)
            if name not in hidden
            if issubclass(cls := type(snapshot.items[name]), torch.Tensor)
            or (name in self._generalized and cls in NUMBER_TYPES)
        ]

    def _describe(self, snapshot: Snapshot) -> _Phase:
        """Return the phase that a snapshot is in, with its `tensors` still empty."""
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
        """Return the real tensor that later traces read instead of an assigned tensor or number."""
        if (name, description) not in self._stand_ins:
            if isinstance(item, torch.Tensor):
                tensor = torch.zeros(tuple(item.shape), dtype=item.dtype)
                if isinstance(item, torch.nn.Parameter):
                    tensor = torch.nn.Parameter(tensor, requires_grad=False)
            else:
                tensor = torch.zeros((), dtype=NUMBER_TYPES[type(item)])
            self._stand_ins[name, description] = tensor
            self._traced.absent_at_start.add(memory_key(tensor))
        return self._stand_ins[name, description]

    def _number_of(self, phase: _Phase) -> int:
        """Return the number of a phase, after adding it to the known phases if it is new."""
        for number, known in enumerate(self._phases):
            if known.descriptions == phase.descriptions:
                return number
        self._phases.append(phase)
        counts = self._count_values()
        changing = [name for name, count in counts.items() if count >= _VALUES_OF_A_COUNTER]
        items = phase.snapshot.items
        self._generalize([name for name in changing if not _is_structure(items.get(name))])
        if len(self._phases) > MAX_PHASES:
            reason = f"is read, and is still changing after {MAX_PHASES} calls"
            raise UnsupportedError(self._refusal(self._most_varied(), reason))
        return len(self._phases) - 1

    def _count_values(self) -> Counter[str]:
        """Count the different descriptions that each item has in the known phases."""
        pairs = {pair: None for phase in self._phases for pair in phase.descriptions.items()}
        return Counter(name for name, _ in pairs)

    def _most_varied(self) -> str:
        """Return the name of the item that changes the most, for an error to blame."""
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
        """Give each assigned tensor its own memory, since state is identified by its memory."""
        if not names:
            return
        storages = {
            name: tensor.untyped_storage().data_ptr()
            for name, tensor in self._phases[0].tensors.items()
            if is_dense(tensor) and tensor.numel()
        }
        sharers = Counter(storages.values())
        if shared := {name for name in names if name in storages and sharers[storages[name]] > 1}:
            self._unshared |= shared
            raise _StartAgain

    def _forbid_writes(self, name: str, tensor: torch.Tensor) -> None:
        self._traced.error_if_written[memory_key(tensor)] = self._refusal(
            name,
            "shares its memory with another attribute, and is both assigned and written in place",
            "Assign a `.clone()`, or use operators that return new tensors.",
        )

    def _refusal(self, name: str, reason: str, advice: str = _ADVICE) -> str:
        frame = self._model_copy.code.line_that_changes(name)
        location = [f"  {frame}: {frame.code}"] if frame else []
        return "\n".join(
            [f"The model's state cannot be compiled: `{name}` {reason}.", *location, f"  {advice}"]
        )


def _require_static_sizes(program: ExportedProgram, converters: Mapping[str, Converter]) -> None:
    """Raise if a program cannot be imported, or if a carried number decides one of its shapes."""
    (graph,) = import_program(program, converters).graphs
    # A model that selects by its inputs' values has such shapes whatever its state is.
    deciding = ancestors(node.output for node in size_definitions(graph).values())
    if any(x in graph.inputs for node in deciding for x in node.inputs):
        return
    if any(value.type.depends_on_data for node in graph for value in node.outputs):
        raise UnsupportedError("A shape depends on the model's state.")


def _is_structure(item: Any) -> bool:
    """Return whether an item is a module or plain object, whose attributes are tracked singly."""
    is_holder = objects.kind_of(type(item)) is objects.Kind.HOLDER
    return is_holder and not isinstance(item, objects.CONTAINERS)


def _may_overflow(number: Any) -> bool:
    """Return whether a carried integer's new value has a power or a very large factor."""
    if not isinstance(number, torch.SymInt):
        return False
    terms = [number.node.expr]
    for term in terms:
        terms += term.args
    return any((term.is_Integer and abs(term) >= _LARGEST_FACTOR) or term.is_Pow for term in terms)
