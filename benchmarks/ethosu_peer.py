"""ExecuTorch's flow to an Ethos-U `.pte`, with its default settings."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from executorch.backends.arm.ethosu import EthosUBackend, EthosUCompileSpec, EthosUPartitioner
from executorch.backends.arm.quantizer import EthosUQuantizer

from benchmarks import tosa_peer
from benchmarks.int8_tasks import Task
from lowerdeck_ethosu.npus import NPUS
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import driver


class Build:
    """Compiles a model, and keeps the TOSA behind each delegate."""

    def __init__(self, task: Task, target: str) -> None:
        self._task, self._target, self._exported = task, target, task.export()
        self._tosa_of: dict[bytes, bytes] = {}

    def compile(self) -> None:
        spec, run_vela = EthosUCompileSpec(self._target), EthosUBackend._compile_tosa_flatbuffer

        def keep_tosa(tosa: bytes, compile_spec: Any) -> Any:
            result = run_vela(tosa, compile_spec)
            self._tosa_of[result.processed_bytes] = tosa
            return result

        task = self._task
        quantized = tosa_peer.quantize(self._exported, task.calibration, EthosUQuantizer(spec))
        with mock.patch.object(EthosUBackend, "_compile_tosa_flatbuffer", keep_tosa):
            self._lowered = tosa_peer.lower(quantized, task.tests[0], EthosUPartitioner(spec))

    def on_reference_model(self) -> Callable[..., Any]:
        return tosa_peer.on_reference_model(self._lowered, self._tosa_of.__getitem__)

    def delegates(self, memory_mode: str) -> list[driver.Compiled]:
        """Run Vela again on each delegate's TOSA, to get the estimates that ExecuTorch drops."""
        system, results = System.of(NPUS[self._target], memory_mode=memory_mode), []
        for payload, tosa in self._tosa_of.items():
            results.append(driver.compile_tosa(tosa, system))
            assert results[-1].commands in payload
        return results
