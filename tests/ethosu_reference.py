"""Checks each run of the Ethos-U simulator against Arm's TOSA reference model."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
from numpy.typing import NDArray

from lowerdeck.pte import session
from lowerdeck_ethosu import blob, build
from lowerdeck_ethosu.formats import pte_runner
from lowerdeck_ethosu.simulator import Simulator
from lowerdeck_ethosu.simulator.machine import Observer
from lowerdeck_ethosu.vela import driver
from lowerdeck_tosa import api as tosa


class _InProcess:
    """An in-process replacement for the worker, since mocks do not reach another process."""

    is_alive = True

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._instance = make(*arguments)

    def call(self, method: str, *arguments: Any) -> Any:
        return copy.deepcopy(getattr(self._instance, method)(*copy.deepcopy(arguments)))


@contextmanager
def beside_reference_model() -> Iterator[list[tosa.Contents]]:
    """Assert that each NPU call gives the same bits as the TOSA graph that Vela compiled it from.

    Compile and run the program inside this context. The yielded list collects the TOSA graph of
    each call that was compared.
    """
    sources: dict[tuple[bytes, bytes], bytes] = {}
    compared: list[tosa.Contents] = []
    compile_regions = build.compile_regions

    def compile_and_keep(*arguments: Any) -> list[tuple[tosa.Encoded, driver.Compiled]]:
        results = compile_regions(*arguments)
        for graph, compiled in results:
            sources[compiled.commands, compiled.constants] = bytes(graph.data)
        return results

    class Checked(Simulator):
        def __init__(self, loaded: blob.Blob, fast_scratch_bytes: int) -> None:
            super().__init__(loaded, fast_scratch_bytes)
            source = sources[bytes(loaded.commands), bytes(loaded.constants)]
            self._graph, self._reference = tosa.read(source), tosa.ReferenceModel(source)

        def run(
            self, inputs: Sequence[NDArray[Any]], observe: Observer | None = None
        ) -> list[NDArray[Any]]:
            results = super().run(inputs, observe)
            typed = [
                _bytes_of(array).view(port.type.dtype).reshape(port.type.max_shape)
                for array, port in zip(inputs, self._graph.inputs, strict=True)
                if port.type
            ]
            for actual, expected in zip(results, self._reference.run(typed), strict=True):
                np.testing.assert_array_equal(
                    _bytes_of(actual).view(expected.dtype), expected.flatten()
                )
            compared.append(self._graph)
            return results

    with (
        mock.patch.object(build, "compile_regions", compile_and_keep),
        mock.patch.object(pte_runner, "Simulator", Checked),
        mock.patch.object(session, "Remote", _InProcess),
    ):
        yield compared


def _bytes_of(array: NDArray[Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(array.tobytes()), dtype=torch.uint8)
