"""Runs a saved `.tflite` with the model's own inputs and outputs."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck.backend import Description, Remote, Runner, Session
from lowerdeck.errors import FormatError, LowerdeckError
from lowerdeck.ir import Expr, Port, ops
from lowerdeck.tflite import reader
from lowerdeck.tflite.emitter import FIRST_CHECK_INDEX
from lowerdeck.tflite.interface import Interface
from lowerdeck.tflite.interpreters import Interpreter, require_installed
from lowerdeck.tflite.runtimes import LITERT, MICRO, Runtime


def tflite_runner(
    name: str,
    runtime: Runtime,
    load: Callable[[Path], Interpreter],
    custom_operators: Collection[str] = (),
) -> Runner:
    """Return a runner for a runtime's `.tflite` files that have no other custom operators.

    `load` is called in the worker process, which must be able to import it. LiteRT's runner also
    takes files from other tools.
    """

    def open_methods(path: Path) -> dict[str, Session]:
        if not (loaded := reader.load(path)):
            raise FormatError(f"{path} is not a .tflite file.")
        require_installed(runtime)
        _, interface = loaded
        remote = Remote(load, path.resolve())
        return {method: _Session(remote, interface, method) for method in interface.methods}

    def open_main(path: Path) -> Session:
        sessions = open_methods(path)
        return sessions.get("forward") or next(iter(sessions.values()))

    def accepts(description: Description) -> bool:
        if description.format != reader.FORMAT:
            return False
        wanted = MICRO if description.details["runtime"] == MICRO.name else LITERT
        needed = set(description.details.get("custom_operators", ()))
        return wanted is runtime and needed <= set(custom_operators)

    return Runner(name, open_main, accepts, open_methods=open_methods)


class _Session:
    """One method of a file that is loaded into an interpreter in the worker process."""

    def __init__(self, remote: Remote, interface: Interface, method: str) -> None:
        self._remote, self._interface, self._method = remote, interface, method

    @property
    def is_alive(self) -> bool:
        return self._remote.is_alive

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        method = self._interface.methods[self._method]
        given = [(port, x) for port, x in zip(method.inputs, inputs, strict=True) if port.type]
        results = iter(self._call([self._to_file(port, x.detach()) for port, x in given]))
        outputs = [
            _from_file(port, next(results))
            if port.type or isinstance(port.literal, Expr)
            else port.literal
            for port in method.outputs
        ]
        for position, new in zip(method.written, results, strict=True):
            port, x = given[position]
            x.detach().copy_(_from_file(port, new))
        return outputs

    def _call(self, operands: list[torch.Tensor]) -> Sequence[torch.Tensor]:
        try:
            results: Sequence[torch.Tensor] = self._remote.call("run", self._method, operands)
        except LowerdeckError as error:
            for row in re.findall(r"index out of bounds\. Got (-\d+)", str(error))[-1:]:
                if 0 <= (number := FIRST_CHECK_INDEX - int(row)) < len(self._interface.checks):
                    raise ops.CheckFailedError(self._interface.checks[number]) from None
            raise
        return results

    def _to_file(self, port: Port, x: torch.Tensor) -> torch.Tensor:
        if x.dtype == torch.int64 and self._interface.runtime == MICRO.name:
            if len(misfits := x[x.int() != x]):
                raise LowerdeckError(
                    f"`{port.name}` holds {misfits[0]}, but {MICRO.name} has no int64 arithmetic: "
                    "the file takes it as int32."
                )
            x = x.int()
        return x.permute(0, 2, 3, 1).contiguous() if port.channels_last else x


def _from_file(port: Port, stored: torch.Tensor) -> Any:
    if not port.type:
        return int(stored)
    y = stored.to(port.type.dtype)
    return y.permute(0, 3, 1, 2) if port.channels_last else y
