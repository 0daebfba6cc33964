"""What each method is compiled from, and its way into the IR."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aten.importer import Importer, shared_states
from lowerdeck.frontend.aten.registry import Converter
from lowerdeck.frontend.capture.export import Examples
from lowerdeck.frontend.python_state.find_phases import Behaviour, Step
from lowerdeck.frontend.python_state.merge_phases import ImportedStep, merge_phases
from lowerdeck.frontend.python_state.model_copy import Replica
from lowerdeck.frontend.reference import GraphReference, ModuleReference, Reference
from lowerdeck.frontend.small_sizes.comparison import Prober, SmallSizes
from lowerdeck.frontend.small_sizes.source_scan import lows_from_source
from lowerdeck.ir import Method, Module, Port, State

Flatten = Callable[[ExportedProgram, Sequence[Port], tuple[Any, ...], dict[str, Any]], list[Any]]
"""Gives one checked input for each port, from a call's arguments."""


@dataclass
class Source:
    """What one method is compiled from."""

    steps: Sequence[Step]
    """By phase."""
    examples: Examples | None
    small_sizes: SmallSizes = field(default_factory=SmallSizes)
    is_module: bool = False

    @property
    def exported(self) -> ExportedProgram:
        """The program of the first call."""
        return self.steps[0].program


class Sources:
    """The source of each method, and the copy of the user's modules that they were traced on."""

    def __init__(
        self, methods: dict[str, Source], behaviour: Behaviour, replica: Replica | None
    ) -> None:
        self.methods = methods
        self._behaviour, self._replica = behaviour, replica
        self._is_probed = False

    def import_(
        self, converters: Mapping[str, Converter], flatten: Flatten
    ) -> tuple[Module, dict[str, list[Any]]]:
        """The model in the IR, and the flat examples of each method that has some.

        A method takes sizes of 0 and 1 only if it is right at them.
        """
        module = self._import(converters)
        examples = {
            name: flatten(source.exported, module.methods[name].inputs, *source.examples)
            for name, source in self.methods.items()
            if source.examples
        }
        if not self._is_probed:
            self._is_probed = True
            narrowed = [self._probe(name, module, examples.get(name)) for name in self.methods]
            if any(narrowed):
                module = self._import(converters)
        return module, examples

    @contextlib.contextmanager
    def references(self, methods: Mapping[str, Method]) -> Iterator[dict[str, Reference]]:
        """PyTorch's own form of each method, over one state that starts as the file's does."""
        held: dict[State, torch.Tensor] = {}
        replica = self._replica
        with replica.from_the_start(held) if replica else contextlib.nullcontext():
            yield {
                name: ModuleReference(replica, name, source.exported.call_spec.in_spec)
                if replica and source.is_module
                else GraphReference(source.exported, methods[name].state_names, held)
                for name, source in self.methods.items()
            }

    def _import(self, converters: Mapping[str, Converter]) -> Module:
        behaviour = self._behaviour
        importers = {
            name: [
                Importer(step.program, converters, len(step.assigned), source.small_sizes.lows)
                for step in source.steps
            ]
            for name, source in self.methods.items()
        }
        written = shared_states(each for row in importers.values() for each in row)
        carried = {
            key: State(name, tensor.detach().clone(memory_format=torch.contiguous_format))
            for key, (name, tensor) in behaviour.carried.items()
        }
        states = written | carried
        _refuse_any(behaviour.must_not_be_written, written)
        _refuse_any(behaviour.must_be_constant, states)
        if self._replica:
            self._replica.states = states
        steps = {
            name: [
                ImportedStep(
                    importer.finish(states, source.small_sizes.guards),
                    [states[key] for key in step.assigned],
                    step.next_phase,
                )
                for importer, step in zip(importers[name], source.steps, strict=True)
            ]
            for name, source in self.methods.items()
        }
        if carried or behaviour.differences:
            self._refuse_differences(steps)
            made_later = [carried[key] for key in behaviour.made_later if key in carried]
            methods = merge_phases(steps, list(carried.values()), made_later)
        else:
            methods = {name: row[0].method for name, row in steps.items()}
        for name, method in methods.items():
            method.assumptions = [*method.assumptions, *self.methods[name].small_sizes.notes]
        return Module(methods)

    def _refuse_differences(self, steps: Mapping[str, Sequence[ImportedStep]]) -> None:
        for name, row in steps.items():
            forms = [
                (imported.method.inputs, imported.method.outputs, step.result_structure)
                for imported, step in zip(row, self.methods[name].steps, strict=True)
            ]
            if any(form != forms[0] for form in forms):
                raise UnsupportedError(self._behaviour.differences)

    def _probe(self, name: str, module: Module, examples: Sequence[Any] | None) -> bool:
        """Find the small sizes that a method takes. Return whether it must be imported again."""
        method, source = module.methods[name], self.methods[name]
        refusal = self._behaviour.unless_a_cache
        if not refusal and all(value.type.is_static for value in method.graph.inputs):
            return False

        @contextlib.contextmanager
        def start() -> Iterator[Reference]:
            with self.references(module.methods) as references:
                yield references[name]

        prober = Prober(method, examples, start)
        if refusal and self._replica and source.is_module and not prober.is_a_cache(self._replica):
            raise UnsupportedError(refusal)
        found = prober.small_sizes({} if source.is_module else lows_from_source(source.exported))
        source.small_sizes = SmallSizes(
            source.small_sizes.lows | found.lows, found.guards, found.notes
        )
        return bool(found.lows or found.guards)


def _refuse_any(refusals: Mapping[Any, str], states: Mapping[Any, State]) -> None:
    for key, refusal in refusals.items():
        if key in states:
            raise UnsupportedError(refusal)
