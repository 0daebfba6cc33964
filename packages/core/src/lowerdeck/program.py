"""A compiled model: its report, its file, and ways to run and check it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils import _pytree as pytree

from lowerdeck.backend import Compilation, Session
from lowerdeck.backend.destination import replacing
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.inputs import flatten_inputs
from lowerdeck.frontend.reference import Reference
from lowerdeck.frontend.sources import Sources
from lowerdeck.ir import Method
from lowerdeck.loading import Loader
from lowerdeck.quantize import LayerNoise, Simulation
from lowerdeck.report import MethodPage, Profile, Report, html_report
from lowerdeck.verification import Verification, compare_runs, join_verifications, noise_limit

_CALLS_TO_VERIFY = 3
"""How many calls `verify` compares. A model with Python state gets one more per extra phase."""


class CompiledMethod:
    """One method of a compiled program, as found in `Program.methods`."""

    def __init__(
        self,
        name: str,
        method: Method,
        sources: Sources,
        loader: Loader,
        noise: float,
        simulation: Simulation | None,
    ) -> None:
        self._name, self._sources, self._loader = name, sources, loader
        self._source = sources.methods[name]
        self._noise, self._simulation = noise, simulation
        self._has_state = bool(method.graph.states)
        self._inputs, self._outputs = (
            [port.real for port in ports] for ports in (method.inputs, method.outputs)
        )
        # The last profile on the examples, so that the HTML report repeats the figures seen.
        self._latest_profile: Profile | None = None

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run this method of the emitted file, with the model's own arguments and results."""
        inputs = self._checked(args, kwargs)
        outputs = self._loader.session(self._name).run(inputs)
        return pytree.tree_unflatten(outputs, self._source.transitions[0].result_structure)

    def verify(self, *args: Any, per_layer: bool = False, **kwargs: Any) -> Verification:
        """Compare this method with PyTorch, as `Program.verify` does for the whole program."""
        inputs = self._given_or_examples(args, kwargs)
        session = self._loader.open()[self._name]
        with self._sources.references(self._loader.compilation.module.methods) as references:
            return self._verify(session, references[self._name], inputs, per_layer)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Return the cost of each layer of this method, on these inputs or else on the examples."""
        profile = self._loader.profile(self._name, self._given_or_examples(args, kwargs))
        if not args and not kwargs:
            self._latest_profile = profile
        return profile

    def _page(self) -> MethodPage:
        """Return this method's part of the HTML report. A profile that fails shows its error."""
        profile: Profile | str
        try:
            profile = self._latest_profile or self.profile()
        except LowerdeckError as error:
            profile = str(error)
        noise: Sequence[LayerNoise] = ()
        if self._simulation and self._source.examples:
            noise = self._simulation.layer_noise(self._given_or_examples((), {}))
        return MethodPage(self._name, profile, noise)

    def _verify(
        self, session: Session, reference: Reference, inputs: list[Any], per_layer: bool
    ) -> Verification:
        calls, repeats = 1, 1
        if self._has_state:
            calls = _CALLS_TO_VERIFY + len(self._source.transitions) - 1
        elif self._source.is_module:
            # The file has no state, but the module may keep some that compiling could not see.
            repeats = _CALLS_TO_VERIFY
        ports = self._inputs, self._outputs
        result = compare_runs(session, reference, inputs, *ports, calls, self._noise, repeats)
        if not per_layer:
            return result
        if not self._simulation:
            raise LowerdeckError("Only a quantized program has noise to show for each layer.")
        return replace(result, layers=self._simulation.layer_noise(inputs))

    def _given_or_examples(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        if args or kwargs or not self._inputs:
            return self._checked(args, kwargs)
        if self._source.examples is None:
            raise LowerdeckError("The exported program has no example inputs. Pass some.")
        return self._checked(*self._source.examples)

    def _checked(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        return flatten_inputs(self._source.exported, self._inputs, args, kwargs)


class Program:
    """A compiled model, as returned by `lowerdeck.compile`."""

    report: Report
    """Which operators run where and why, the memory needed, and the inputs and outputs."""
    methods: Mapping[str, CompiledMethod]
    """The methods by name, each with its own `run`, `verify` and `profile`. They share state."""

    def __init__(
        self,
        compilation: Compilation,
        report: Report,
        sources: Sources,
        simulations: Mapping[str, Simulation],
    ) -> None:
        assert compilation.artifact
        self.report, self._sources = report, sources
        self._artifact, self._loader = compilation.artifact, Loader(compilation)
        noise = noise_limit(report.quantization)
        self.methods = {
            name: CompiledMethod(name, method, sources, self._loader, noise, simulations.get(name))
            for name, method in compilation.module.methods.items()
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file or folder. A failure leaves no partial output, and keeps any old one."""
        self._artifact.save(Path(path))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the emitted file, with the model's own arguments and results. State carries over."""
        return self._main().run(*args, **kwargs)

    def reset(self) -> None:
        """Reset the program's state to its initial value."""
        self._loader.reset()

    def verify(self, *args: Any, per_layer: bool = False, **kwargs: Any) -> Verification:
        """Compare the emitted file with PyTorch, on these inputs or else on the examples.

        PyTorch runs the module's own code, or the graph of an exported program. Both sides start
        from the state at compile time, and are compared over several calls. If there are several
        methods, each runs in turn on its examples, and they share their state. The model, the
        inputs and this program's state do not change. `per_layer` adds the simulated noise of each
        quantized layer.
        """
        if args or kwargs or len(self.methods) == 1:
            return self._main().verify(*args, per_layer=per_layer, **kwargs)
        sessions, results = self._loader.open(), {}
        with self._sources.references(self._loader.compilation.module.methods) as references:
            for name, method in self.methods.items():
                inputs = method._given_or_examples((), {})
                results[name] = method._verify(sessions[name], references[name], inputs, per_layer)
        return join_verifications(results)

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Return the cost of each layer, on these inputs or else on the examples.

        The program's state does not change.
        """
        return self._main().profile(*args, **kwargs)

    def save_report(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one HTML page, with a profile, memory over time and layer noise."""
        pages = [method._page() for method in self.methods.values()]
        text = html_report(self._loader.compilation, self.report, pages)
        with replacing(Path(path)) as file:
            file.write(text.encode())

    def _main(self) -> CompiledMethod:
        """Return `forward` or the only method, and raise if the choice is ambiguous."""
        first = next(iter(self.methods))
        if len(self.methods) > 1 and "forward" not in self.methods:
            raise LowerdeckError(
                f"The program has the methods {', '.join(self.methods)}. Choose one, as in "
                f'`program.methods["{first}"]`.'
            )
        return self.methods.get("forward") or self.methods[first]
