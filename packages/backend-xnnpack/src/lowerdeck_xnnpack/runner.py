"""Runs a `.pte` on the stock ExecuTorch runtime, in Lowerdeck's worker process."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Description, Remote, Runner, Session
from lowerdeck.ir import ops
from lowerdeck.pte import failed_check
from lowerdeck_xnnpack import runtime, schema
from lowerdeck_xnnpack.profiler import profile


class _LoadedProgram:
    """Lives in the worker."""

    def __init__(self, files: runtime.Files, names: list[str]) -> None:
        self._program = runtime.load(files)
        # The methods of one loaded program share their memory, and so their state.
        self._methods = {name: self._program.load_method(name) for name in names}

    def run(self, name: str, inputs: list[Any]) -> tuple[list[Any], dict[int, torch.Tensor]]:
        """The outputs, and the inputs that the method had no copy of, and so may have written."""
        outputs, meta = self._methods[name](inputs), self._program.method_meta(name)
        return outputs, {
            index: x
            for index, x in enumerate(inputs)
            if isinstance(x, torch.Tensor) and not meta.input_tensor_meta(index).is_memory_planned()
        }


def _open_methods(path: Path) -> dict[str, Session]:
    files, description = runtime.locate(path)
    remote = Remote(_LoadedProgram, files, list(description.methods))
    return {name: _Session(remote, description, name) for name in description.methods}


def _open(path: Path) -> Session:
    sessions = _open_methods(path)
    return sessions.get("forward") or next(iter(sessions.values()))


class _Session:
    def __init__(self, remote: Remote, description: Description, name: str) -> None:
        self._remote, self._description, self._name = remote, description, name

    @property
    def is_alive(self) -> bool:
        return self._remote.is_alive

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        ports, _ = self._description.methods[self._name]
        laid_out = runtime.lay_out(ports, inputs)
        try:
            outputs, written = self._remote.call("run", self._name, laid_out)
        except LowerdeckError as error:
            if message := failed_check(self._description, str(error)):
                raise ops.CheckFailedError(message) from None
            raise
        for index, tensor in written.items():
            inputs[index].detach().copy_(tensor)
        return list(outputs)


def _accepts(description: Description) -> bool:
    return description.format == "pte" and set(description.details["delegate_calls"]) <= {
        schema.DELEGATE_ID
    }


RUNNER = Runner("executorch", _open, _accepts, open_methods=_open_methods, profile=profile)
