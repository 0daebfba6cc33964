"""A compiled model: its report, its file, and ways to run and check it."""

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.utils import _pytree as pytree

from lowerdeck.backend import Compilation, Session
from lowerdeck.backend.destination import replacing
from lowerdeck.dataset import Dataset, Evaluation
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.float32_reference import Float32Reference
from lowerdeck.frontend.inputs import flatten_inputs
from lowerdeck.frontend.reference import Reference
from lowerdeck.frontend.sources import Sources
from lowerdeck.ir import Method, Module, dims
from lowerdeck.loading import Loader
from lowerdeck.quantize import LayerNoise, Simulation
from lowerdeck.quantize.calibration.batches import Batches, checked_batch, without_glitches
from lowerdeck.report import MethodPage, Profile, Report, html_report
from lowerdeck.verification import (
    Comparison,
    Verification,
    join_verifications,
    noise_limit,
    rounding_limit,
    with_calibration,
)

_CALLS_TO_VERIFY = 3
"""How many calls `verify` compares. A model with Python state gets one more per extra phase."""
_FEW_ELEMENTS = 64
"""A quantized output with fewer elements than this shows its variation only over several calls."""
_SEPARATE_CALLS, _STREAMED_CALLS, _CALIBRATION_BYTES = 8, 4096, 16 << 20
"""The limits on the calibration batches that a program keeps for `verify`, for each method."""

_Replayed = tuple[Verification, Mapping[str, float]]
"""The comparison on a method's calibration batches, and how much each output varies on them."""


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
        batches: Sequence[Any],
    ) -> None:
        self._name, self._sources, self._loader = name, sources, loader
        self._source = sources.methods[name]
        self._noise, self._simulation, self._batches = noise, simulation, batches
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
        if any(isinstance(x, Dataset) for x in (*args, *kwargs.values())):
            if len(args) != 1 or kwargs:
                raise LowerdeckError(
                    "A data set holds all inputs, so give it alone: `verify(ld.Dataset(batches))`."
                )
            return self._verify_on_dataset(args[0], per_layer)
        inputs = self._given_or_examples(args, kwargs)
        # With other methods, this one's batches start from the state that their batches leave.
        can_replay = not self._has_state or len(self._sources.methods) == 1
        replayed = None
        if can_replay and self._needs_more_calls():
            with self._fresh_comparison() as comparison:
                replayed = self._replay_calibration(comparison)
        with self._fresh_comparison() as comparison:
            result = self._verify(comparison, inputs, per_layer, replayed)
        return result if result.ok else self._verify_in_float32(inputs, per_layer) or result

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

    def _comparison(self, session: Session, reference: Reference) -> Comparison:
        ports = self._inputs, self._outputs
        scores = self._simulation.scores if self._simulation else ()
        return Comparison(session, reference, *ports, self._noise, self._has_state, scores)

    @contextlib.contextmanager
    def _fresh_comparison(self) -> Iterator[Comparison]:
        session = self._loader.open()[self._name]
        with self._sources.references(self._loader.compilation.module.methods) as references:
            yield self._comparison(session, references[self._name])

    def _verify(
        self, comparison: Comparison, inputs: list[Any], per_layer: bool, replayed: _Replayed | None
    ) -> Verification:
        calls, repeats = 1, 1
        if self._has_state:
            calls = _CALLS_TO_VERIFY + len(self._source.transitions) - 1
        elif self._source.is_module:
            # The file has no state, but the module may keep some that compiling could not see.
            repeats = _CALLS_TO_VERIFY
        further, variations = replayed or (Verification((), 0), {})
        result = replace(comparison, variations=variations).on_one_input(inputs, calls, repeats)
        result = with_calibration(result, further)
        return (
            replace(result, layers=self._simulated().layer_noise(inputs)) if per_layer else result
        )

    def _verify_in_float32(self, inputs: list[Any], per_layer: bool) -> Verification | None:
        """Compare the file of a 16-bit model with PyTorch when that computes in float32 too."""
        if not self._loader.compilation.module.widened_from or self._simulation:
            return None
        # An operator may refuse the wider operands, and then the first comparison stands.
        with contextlib.suppress(LowerdeckError), self._fresh_comparison() as comparison:
            reference = Float32Reference(comparison.reference, self._outputs)
            result = self._verify(replace(comparison, reference=reference), inputs, per_layer, None)
            return replace(result, is_against_float32=True)
        return None

    def _needs_more_calls(self) -> bool:
        """Return whether one input may hide a fault: state that drifts, or a small output's."""
        shapes = [port.type.shape for port in self._outputs if port.type]
        is_small = any(math.prod(map(dims.lower, shape)) < _FEW_ELEMENTS for shape in shapes)
        return bool(self._batches) and (self._has_state or is_small)

    def _replay_calibration(self, comparison: Comparison) -> _Replayed:
        calls = [checked_batch(self._inputs, batch) for batch in self._batches]
        return comparison.on_calls(calls if self._has_state else without_glitches(calls))

    def _verify_on_dataset(self, data: Dataset, per_layer: bool) -> Verification:
        simulation = self._simulated() if per_layer else None
        evaluation = Evaluation(data, self._inputs, self._source.transitions[0].result_structure)
        with self._fresh_comparison() as comparison:
            result = comparison.on_dataset(evaluation)
        if simulation:
            return replace(result, layers=simulation.layer_noise(evaluation.first_inputs))
        return result

    def _simulated(self) -> Simulation:
        if not self._simulation:
            raise LowerdeckError("Only a quantized program has noise to show for each layer.")
        return self._simulation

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
        calibration: Mapping[str, Batches],
    ) -> None:
        assert compilation.artifact
        self.report, self._sources = report, sources
        self._artifact, self._loader = compilation.artifact, Loader(compilation)
        noise = max(noise_limit(report.quantization), rounding_limit(compilation.module))
        kept = _batches_to_verify(compilation.module, calibration)
        self.methods = {
            name: CompiledMethod(
                name,
                method,
                sources,
                self._loader,
                noise,
                simulations.get(name),
                kept.get(name, ()),
            )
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
        """Compare the emitted file with PyTorch: on these inputs, a `Dataset`, or the examples.

        PyTorch runs the module's own code, or the graph of an exported program. Both sides start
        from the state at compile time, and are compared over several calls. If there are several
        methods, each runs in turn on its examples, and they share their state. The model, the
        inputs and this program's state do not change. `per_layer` adds the simulated noise of each
        quantized layer.

        On a `Dataset`, the result also has each output's top-1 agreement, cosine and KL divergence,
        and the metrics. Without one, a quantized program with state or with a small output is also
        compared on its first calibration batches.
        """
        if args or kwargs or len(self.methods) == 1:
            return self._main().verify(*args, per_layer=per_layer, **kwargs)
        replayed, results = {}, {}
        if replaying := {name: x for name, x in self.methods.items() if x._needs_more_calls()}:
            with self._fresh_comparisons() as comparisons:
                for name, method in replaying.items():
                    replayed[name] = method._replay_calibration(comparisons[name])
        with self._fresh_comparisons() as comparisons:
            for name, method in self.methods.items():
                inputs = method._given_or_examples((), {})
                results[name] = method._verify(
                    comparisons[name], inputs, per_layer, replayed.get(name)
                )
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

    @contextlib.contextmanager
    def _fresh_comparisons(self) -> Iterator[dict[str, Comparison]]:
        """Yield a comparison for each method. They share their state, which is the initial one."""
        sessions = self._loader.open()
        with self._sources.references(self._loader.compilation.module.methods) as references:
            yield {
                name: method._comparison(sessions[name], references[name])
                for name, method in self.methods.items()
            }

    def _main(self) -> CompiledMethod:
        """Return `forward` or the only method, and raise if the choice is ambiguous."""
        first = next(iter(self.methods))
        if len(self.methods) > 1 and "forward" not in self.methods:
            raise LowerdeckError(
                f"The program has the methods {', '.join(self.methods)}. Choose one, as in "
                f'`program.methods["{first}"]`.'
            )
        return self.methods.get("forward") or self.methods[first]


def _batches_to_verify(module: Module, calibration: Mapping[str, Batches]) -> dict[str, list[Any]]:
    """Return copies of each method's first batches, which `verify` replays in that order."""
    kept, is_stream_whole = {}, True
    for name, batches in calibration.items():
        if not module.methods[name].graph.states:
            kept[name], _ = batches.excerpt(_SEPARATE_CALLS, _CALIBRATION_BYTES)
        elif is_stream_whole:
            # After a gap in the stream, a method would start from state that it never met.
            kept[name], is_stream_whole = batches.excerpt(_STREAMED_CALLS, _CALIBRATION_BYTES)
    return kept
