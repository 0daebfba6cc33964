"""Makes Lowerdeck run its files on a phone's runtime, so that existing checks apply to it."""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from lowerdeck import LowerdeckError, plugins
from lowerdeck.backend import Runner, Session, Target
from lowerdeck.ir import raw_bytes
from lowerdeck.pte import PteFile, PteSession
from lowerdeck_xnnpack.runner import RUNNER
from phone.process import Module, Phone, Source


def _execute(
    module: Module, method: str, inputs: list[Any]
) -> tuple[list[Any], dict[int, torch.Tensor]]:
    """Run a method, and return its outputs and the inputs that it changed."""
    before = {index: x.clone() for index, x in enumerate(inputs) if isinstance(x, torch.Tensor)}
    try:
        outputs = module.run(method, *inputs)
    except RuntimeError as error:
        raise LowerdeckError(f"The runtime failed: {error}") from None
    changed = (index for index, x in before.items() if raw_bytes(x) != raw_bytes(inputs[index]))
    return outputs, {index: inputs[index] for index in changed}


@contextmanager
def running_on(phone: Phone, source: Source = "mapping") -> Iterator[None]:
    """Make `Program.run` and `verify` run `xnnpack` files on the phone, inside this context."""
    opened: list[tuple[weakref.ref[Module], int]] = []
    find_runner = plugins.find_runner

    def open_methods(path: Path) -> dict[str, Session]:
        file = PteFile.open(path)
        module = phone.open(path, source, share_arenas=True)
        opened.append((weakref.ref(module), module.handle))
        for name in file.description.methods:
            module.load(name)
        execute = functools.partial(_execute, module)
        return {name: PteSession(file, name, execute) for name in file.description.methods}

    def find_phone_runner(target: Target) -> Runner:
        runner = find_runner(target)
        return replace(runner, open_methods=open_methods) if runner is RUNNER else runner

    with mock.patch.object(plugins, "find_runner", find_phone_runner):
        yield
    for module, handle in opened:
        if module() is None:
            phone.request("close", handle)
