"""Runs a `.pte` on the stock ExecuTorch runtime, in Lowerdeck's worker process."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Description, Remote, Runner
from lowerdeck.pte import describe
from lowerdeck_xnnpack import schema


class _LoadedMethod:
    """Lives in the worker, which is the only place that imports ExecuTorch."""

    def __init__(self, path: str) -> None:
        from executorch.extension.pybindings import portable_lib

        verification = portable_lib.Verification.InternalConsistency
        self._program = portable_lib._load_program(path, program_verification=verification)
        self._method = self._program.load_method("forward")
        self._meta = self._program.method_meta("forward")

    def run(self, inputs: list[Any]) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """The outputs, and the inputs that the method had no copy of, and so may have written."""
        outputs = self._method(inputs)
        return outputs, {
            index: x
            for index, x in enumerate(inputs)
            if isinstance(x, torch.Tensor)
            and not self._meta.input_tensor_meta(index).is_memory_planned()
        }


class _Session:
    def __init__(self, path: Path) -> None:
        if not importlib.util.find_spec("executorch"):
            raise LowerdeckError(
                "Running a .pte needs the ExecuTorch runtime, which is not installed; compiling "
                "does not. "
                "Install the extra `lowerdeck-xnnpack[run]`."
            )
        description = describe(path)
        assert description
        self._ports = description.inputs
        self._remote = Remote(_LoadedMethod, str(path.resolve()))

    @property
    def is_alive(self) -> bool:
        return self._remote.is_alive

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        # The runtime copies an input's bytes as they lie, whatever its strides say.
        laid_out = [
            x.contiguous(
                memory_format=torch.channels_last if port.channels_last else torch.contiguous_format
            )
            if port.type
            else port.literal
            for port, x in zip(self._ports, inputs, strict=True)
        ]
        outputs, written = self._remote.call("run", laid_out)
        for index, tensor in written.items():
            inputs[index].detach().copy_(tensor)
        return list(outputs)


def _accepts(description: Description) -> bool:
    return description.format == "pte" and set(description.details["delegate_calls"]) <= {
        schema.DELEGATE_ID
    }


RUNNER = Runner("executorch", _Session, _accepts)
