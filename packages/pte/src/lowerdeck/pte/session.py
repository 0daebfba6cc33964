"""Runs a saved `.pte`, on whichever executor a backend loads it into."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from lowerdeck.backend import Description, Remote, Runner, Session
from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.ir import ops
from lowerdeck.pte import reader, schema
from lowerdeck.pte.stepper import DelegateCall, DelegateData, Stepper
from lowerdeck.pte.weights_file import find_weights

MethodResults = tuple[Sequence[Any], Mapping[int, torch.Tensor]]
"""The outputs of one call, and by position, the inputs that the method may have written."""


@dataclass(frozen=True)
class PteFile:
    """A saved `.pte` that has been checked for damage. Its paths are absolute."""

    path: Path
    weights: Path | None
    """The `.ptd` file, if the program keeps its weights in one."""
    description: Description

    @staticmethod
    def open(path: Path) -> "PteFile":
        """Check and describe the file, and its weights file if it has one."""
        if not (description := reader.describe(path)):
            raise FormatError(f"{path} is not a .pte file.")
        weights = find_weights(path, description)
        return PteFile(path.resolve(), weights and weights.resolve(), description)

    def lay_out(self, method: str, inputs: Sequence[Any]) -> list[Any]:
        """Return the inputs in the method's memory formats, since the runtime ignores strides."""
        ports, _ = self.description.methods[method]
        formats = {True: torch.channels_last, False: torch.contiguous_format}
        return [
            x.contiguous(memory_format=formats[port.channels_last]) if port.type else port.literal
            for port, x in zip(ports, inputs, strict=True)
        ]


class PteSession:
    """The `Session` of one method of a loaded `.pte`.

    `execute` takes the method's name and its inputs. When it fails, it raises a `LowerdeckError`
    that quotes the runtime's log.
    """

    def __init__(
        self,
        file: PteFile,
        method: str,
        execute: Callable[[str, list[Any]], MethodResults],
        is_alive: Callable[[], bool] = lambda: True,
    ) -> None:
        self._file, self._method, self._execute, self._is_alive = file, method, execute, is_alive

    @property
    def is_alive(self) -> bool:
        return self._is_alive()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        laid_out = self._file.lay_out(self._method, inputs)
        try:
            outputs, written = self._execute(self._method, laid_out)
        except LowerdeckError as error:
            if message := _failed_check(self._file.description, str(error)):
                raise ops.CheckFailedError(message) from None
            raise
        for position, tensor in written.items():
            inputs[position].detach().copy_(tensor)
        return list(outputs)


def _failed_check(description: Description, log: str) -> str | None:
    """Return the message of the run-time check that failed, if the runtime's log shows one."""
    logged = re.search(f"{re.escape(schema.FAILURE_PREFIX)}(.*?)(?: for gelu)?$", log, re.MULTILINE)
    if not logged:
        return None
    # The runtime cuts a long line short, so the whole text comes from the file.
    messages: list[str] = description.details.get("checks", [])
    return next((text for text in messages if text.startswith(logged[1])), logged[1])


def pte_runner(name: str, delegate_id: str, load: Callable[[PteFile], Remote]) -> Runner:
    """Return a runner for the `.pte` files that call no delegate but `delegate_id`.

    `load` creates an object in the worker process. That object's `run(method, inputs)` returns
    the outputs, and by position, the inputs that the method may have written.
    """

    def open_methods(path: Path) -> dict[str, Session]:
        file = PteFile.open(path)
        remote = load(file)
        execute = functools.partial(remote.call, "run")
        return {
            method: PteSession(file, method, execute, lambda: remote.is_alive)
            for method in file.description.methods
        }

    def open_main(path: Path) -> Session:
        sessions = open_methods(path)
        return sessions.get("forward") or next(iter(sessions.values()))

    def accepts(description: Description) -> bool:
        is_pte = description.format == reader.FORMAT
        return is_pte and set(description.details["delegate_calls"]) <= {delegate_id}

    return Runner(name, open_main, accepts, open_methods=open_methods)


def stepping_runner(
    name: str, delegate_id: str, load_delegate: Callable[[DelegateData], DelegateCall]
) -> Runner:
    """Return a runner that executes a `.pte` on the `Stepper`, with a simulated delegate.

    It runs in the worker process, which must be able to import `load_delegate`.
    """
    delegates = {delegate_id: load_delegate}
    runner = pte_runner(name, delegate_id, lambda file: Remote(_Stepped, file.path, delegates))
    return replace(runner, is_stand_in=True)


class _Stepped:
    """A program that is loaded into the `Stepper`, in the worker process."""

    def __init__(
        self, path: Path, delegates: Mapping[str, Callable[[DelegateData], DelegateCall]]
    ) -> None:
        self._stepper = Stepper(path, delegates)

    def run(self, method: str, inputs: list[Any]) -> MethodResults:
        if method != self._stepper.method:
            raise LowerdeckError(f"Only the method `{self._stepper.method}` can be simulated.")
        outputs = self._stepper.run(inputs)
        return outputs, {position: inputs[position] for position in self._stepper.borrowed_inputs}
