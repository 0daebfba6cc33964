"""A compiled model: its report, its file, and ways to run and check it."""

import os
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck import plugins
from lowerdeck.backend import Compilation, Session
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend import Examples, Reference, SizeGuards
from lowerdeck.inputs import flatten_inputs
from lowerdeck.quantize import ConvertingSession, Simulation
from lowerdeck.report import Report
from lowerdeck.verification import Verification, compare_runs, noise_limit

_CALLS_TO_VERIFY_STATE = 3


class Program:
    """What `lowerdeck.compile` returns."""

    report: Report
    """What runs where and why, memory, inputs and outputs."""

    def __init__(
        self,
        compilation: Compilation,
        report: Report,
        exported: ExportedProgram,
        examples: Examples | None,
        simulation: Simulation | None = None,
    ) -> None:
        assert compilation.artifact
        self.report = report
        self._artifact, self._target = compilation.artifact, compilation.target
        self._exported, self._examples = exported, examples
        self._simulation = simulation
        method = compilation.module.methods["forward"]
        self._inputs, self._outputs = (
            [port.real for port in ports] for ports in (method.inputs, method.outputs)
        )
        self._states = compilation.module.states
        self._guards = SizeGuards(exported)
        self._session: Session | None = None
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file or folder. On failure nothing is left, and an existing one is kept."""
        self._artifact.save(Path(path))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Run the emitted file, with the model's own arguments and results. State carries over."""
        inputs = self._flatten(args, kwargs)
        self._guards.check(inputs)
        self._session = self._session or self._open()
        if not self._session.is_alive:
            if self._states:
                raise LowerdeckError(
                    "The runtime's process ended, and the state with it. Call `reset()` to start "
                    "again."
                )
            self._session = self._open()
        return pytree.tree_unflatten(self._session.run(inputs), self._exported.call_spec.out_spec)

    def reset(self) -> None:
        """Put the state back to its initial value."""
        if self._states:
            self._session = None

    def verify(self, *args: Any, per_layer: bool = False, **kwargs: Any) -> Verification:
        """Compare the emitted file with PyTorch, on these inputs or else on the examples.

        Both start from the initial state, and a model with state is called several times.
        Neither the model, the inputs nor this program's state changes. `per_layer` adds
        the noise of each quantized layer, from a simulation.
        """
        if not args and not kwargs and self._inputs:
            if self._examples is None:
                raise LowerdeckError(
                    "The exported program has no example inputs. Pass some to `verify`."
                )
            args, kwargs = self._examples
        inputs = self._flatten(args, kwargs)
        self._guards.check(inputs)
        reference = Reference(self._exported, self._states)
        calls = _CALLS_TO_VERIFY_STATE if self._states else 1
        noise = noise_limit(self.report.quantization)
        result = compare_runs(
            self._open(), reference, inputs, self._inputs, self._outputs, calls, noise
        )
        if not per_layer:
            return result
        if not self._simulation:
            raise LowerdeckError("Only a quantized program has noise to show for each layer.")
        return replace(result, layers=self._simulation.layer_noise(inputs))

    def _flatten(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        return flatten_inputs(self._exported, self._inputs, args, kwargs)

    def _open(self) -> Session:
        name = "model" + plugins.find_serializer(self._target).suffix
        if self._folder is None:
            folder = tempfile.TemporaryDirectory(prefix="lowerdeck-")
            self.save(Path(folder.name, name))
            self._folder = folder
        session = plugins.find_runner(self._target).open(Path(self._folder.name, name))
        return ConvertingSession(session, self.report.inputs, self.report.outputs)
