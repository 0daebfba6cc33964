"""Runs a `.pte` on the stock ExecuTorch runtime, in Lowerdeck's worker process."""

from dataclasses import replace
from typing import Any

import torch

from lowerdeck.backend import Remote
from lowerdeck.pte import PteFile, pte_runner
from lowerdeck_xnnpack import runtime, schema
from lowerdeck_xnnpack.profiler import profile


class _LoadedProgram:
    """A program that is loaded into the runtime, in the worker process."""

    def __init__(self, file: PteFile) -> None:
        self._program, self._methods = runtime.load(file)

    def run(self, name: str, inputs: list[Any]) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """Return the outputs, and the inputs that the method did not copy and may have written."""
        outputs, meta = self._methods[name](inputs), self._program.method_meta(name)
        return outputs, {
            index: x
            for index, x in enumerate(inputs)
            if isinstance(x, torch.Tensor) and not meta.input_tensor_meta(index).is_memory_planned()
        }


def _load(file: PteFile) -> Remote:
    runtime.require_installed()
    return Remote(_LoadedProgram, file)


RUNNER = replace(pte_runner("executorch", schema.DELEGATE_ID, _load), profile=profile)
