"""Imports the traced programs of all methods as one IR module, with their state shared."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.aten.importer import ProgramImporter
from lowerdeck.frontend.aten.registry import Converter
from lowerdeck.frontend.capture.export import Examples
from lowerdeck.frontend.inputs import flatten_inputs
from lowerdeck.frontend.integer_weights import IntegerWeight
from lowerdeck.frontend.python_state.find_phases import TracedModel, Transition
from lowerdeck.frontend.python_state.merge_phases import ImportedTransition, merge_phases
from lowerdeck.frontend.python_state.model_copy import ModelCopy
from lowerdeck.frontend.reference import GraphReference, ModuleReference, Reference
from lowerdeck.frontend.small_sizes.comparison import SmallSizes, TorchComparison
from lowerdeck.frontend.small_sizes.source_scan import lower_bounds_from_source
from lowerdeck.frontend.stored_tensors import MemoryKey
from lowerdeck.ir import Method, Module, State


@dataclass
class Source:
    """The traced programs and the example inputs of one method."""

    transitions: Sequence[Transition]
    """What the method does in each phase. Most models have only one phase."""
    examples: Examples | None
    small_sizes: SmallSizes = field(default_factory=SmallSizes)
    is_module: bool = False
    """Whether the method was traced from a module, whose Python code can still be run."""

    @property
    def exported(self) -> ExportedProgram:
        """The exported program of the method's first call."""
        return self.transitions[0].program

    def importers(self, converters: Mapping[str, Converter]) -> list[ProgramImporter]:
        """Return an importer for the method's program in each phase."""
        lower_bounds = self.small_sizes.lower_bounds
        return [
            ProgramImporter(each.program, converters, len(each.assigned), lower_bounds)
            for each in self.transitions
        ]


class Sources:
    """The `Source` of each method, and the copy of the user's modules that they were traced on."""

    def __init__(
        self, methods: dict[str, Source], traced: TracedModel, model_copy: ModelCopy | None
    ) -> None:
        self.methods = methods
        self._traced, self._model_copy = traced, model_copy
        self._are_sizes_tested = False

    @property
    def integer_weights(self) -> Mapping[MemoryKey, IntegerWeight]:
        """The parts of each quantized tensor, by the float constant that stands for it."""
        return self._model_copy.integer_weights if self._model_copy else {}

    def import_(self, converters: Mapping[str, Converter]) -> tuple[Module, dict[str, list[Any]]]:
        """Return the IR module, and the flat example inputs of each method that has some.

        The first import also tests dynamic sizes of 0 and 1, and rules out those at which a method
        differs from PyTorch.
        """
        module = self._import(converters)
        examples = {
            name: flatten_inputs(source.exported, module.methods[name].inputs, *source.examples)
            for name, source in self.methods.items()
            if source.examples
        }
        if not self._are_sizes_tested:
            self._are_sizes_tested = True
            narrowed = [
                self._test_small_sizes(name, module, examples.get(name)) for name in self.methods
            ]
            if any(narrowed):
                module = self._import(converters)
        return module, examples

    @contextlib.contextmanager
    def references(self, methods: Mapping[str, Method]) -> Iterator[dict[str, Reference]]:
        """Yield a PyTorch reference for each method. They share one state, at its initial value."""
        held: dict[State, torch.Tensor] = {}
        model_copy = self._model_copy
        with model_copy.in_initial_state(held) if model_copy else contextlib.nullcontext():
            yield {
                name: ModuleReference(model_copy, name, source.exported.call_spec.in_spec)
                if model_copy and source.is_module
                else GraphReference(source.exported, methods[name].state_names, held)
                for name, source in self.methods.items()
            }

    def _import(self, converters: Mapping[str, Converter]) -> Module:
        traced = self._traced
        importers = {name: source.importers(converters) for name, source in self.methods.items()}
        written: dict[MemoryKey, State] = {}
        for importer in itertools.chain.from_iterable(importers.values()):
            # A tensor that any program writes is state in every program that holds it.
            written = importer.import_calls() | written
        carried = {
            key: State(name, tensor.detach().clone(memory_format=torch.contiguous_format))
            for key, (name, tensor) in traced.carried.items()
        }
        states = written | carried
        _refuse_any(traced.error_if_written, written)
        _refuse_any(traced.error_if_state, states)
        if self._model_copy:
            self._model_copy.states = states
        imported = {name: self._finish(name, importers[name], states) for name in self.methods}
        if carried or any(len(phases) > 1 for phases in imported.values()):
            absent_at_start = [carried[key] for key in traced.absent_at_start if key in carried]
            methods = merge_phases(imported, list(carried.values()), absent_at_start)
        else:
            methods = {name: phases[0].method for name, phases in imported.items()}
        for name, method in methods.items():
            method.assumptions = [*method.assumptions, *self.methods[name].small_sizes.notes]
        return Module(methods)

    def _finish(
        self, name: str, importers: Sequence[ProgramImporter], states: Mapping[MemoryKey, State]
    ) -> list[ImportedTransition]:
        """Return a method's IR in each phase. Its inputs and results must be the same in all."""
        source, imported, signatures = self.methods[name], [], []
        for importer, transition in zip(importers, source.transitions, strict=True):
            method = importer.finish(states, source.small_sizes.guards)
            assigned = [states[key] for key in transition.assigned]
            imported.append(ImportedTransition(method, assigned, transition.next_phase))
            signatures.append((method.inputs, method.outputs, transition.result_structure))
        if any(signature != signatures[0] for signature in signatures[1:]):
            raise UnsupportedError(self._traced.error_if_signatures_differ)
        return imported

    def _test_small_sizes(self, name: str, module: Module, examples: Sequence[Any] | None) -> bool:
        """Find the small sizes that a method can take, and return whether to import it again."""
        method, source = module.methods[name], self.methods[name]
        refusal = self._traced.error_unless_cache
        if not refusal and all(value.type.is_static for value in method.graph.inputs):
            return False

        @contextlib.contextmanager
        def start() -> Iterator[Reference]:
            with self.references(module.methods) as references:
                yield references[name]

        comparison = TorchComparison(method, examples, start)
        model_copy = self._model_copy if source.is_module else None
        if refusal and model_copy and not comparison.is_a_cache(model_copy):
            raise UnsupportedError(refusal)
        known = {} if source.is_module else lower_bounds_from_source(source.exported)
        found = comparison.small_sizes(known)
        source.small_sizes = SmallSizes(
            source.small_sizes.lower_bounds | found.lower_bounds, found.guards, found.notes
        )
        return bool(found.lower_bounds or found.guards)


def _refuse_any(refusals: Mapping[MemoryKey, str], states: Mapping[MemoryKey, State]) -> None:
    """Raise the message of the first tensor in `refusals` that is among the `states`."""
    for key, refusal in refusals.items():
        if key in states:
            raise UnsupportedError(refusal)
