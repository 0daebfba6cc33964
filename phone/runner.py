"""Makes Lowerdeck run its files on a phone's runtime, so that existing checks apply to it."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

from lowerdeck import LowerdeckError, plugins
from lowerdeck.backend import Description, Runner, Session, Target
from lowerdeck.ir import ops
from lowerdeck.pte import describe, failed_check
from lowerdeck_xnnpack.runner import RUNNER
from lowerdeck_xnnpack.runtime import lay_out
from phone.process import Module, Phone, Source


@dataclass
class _Session:
    module: Module
    description: Description
    method: str
    is_alive = True

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        ports, _ = self.description.methods[self.method]
        laid_out = lay_out(ports, inputs)
        try:
            outputs = self.module.run(self.method, *laid_out)
        except RuntimeError as error:
            if message := failed_check(self.description, str(error)):
                raise ops.CheckFailedError(message) from None
            raise LowerdeckError(f"The runtime failed: {error}") from None
        for port, given, written in zip(ports, inputs, laid_out, strict=True):
            if port.type and written is not given and not written.equal(given):
                given.detach().copy_(written)
        return outputs


@contextmanager
def running_on(phone: Phone, source: Source = "mapping") -> Iterator[None]:
    """Make `Program.run` and `verify` run `xnnpack` files on the phone, inside this context."""
    opened: list[tuple[weakref.ref[Module], int]] = []
    find_runner = plugins.find_runner

    def open_methods(path: Path) -> dict[str, Session]:
        description = describe(path)
        assert description
        module = phone.open(path, source, share_arenas=True)
        opened.append((weakref.ref(module), module.handle))
        for name in description.methods:
            module.load(name)
        return {name: _Session(module, description, name) for name in description.methods}

    def find_phone_runner(target: Target) -> Runner:
        runner = find_runner(target)
        return replace(runner, open_methods=open_methods) if runner is RUNNER else runner

    with mock.patch.object(plugins, "find_runner", find_phone_runner):
        yield
    for module, handle in opened:
        if module() is None:
            phone.request("close", handle)
