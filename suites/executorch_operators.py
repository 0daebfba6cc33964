"""ExecuTorch's own operator suite, and the pytest plugin that takes its models as cases.

The suite's tests pass each model to the fixture `test_runner`. The plugin replaces that fixture
with one that only collects the models.
"""

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from suites.case import Case, Inputs, cloned

_SUITE = "executorch.backends.test.suite.operators"


class _Runner:
    def __init__(self, test: str, collected: list[Case]) -> None:
        self._flow = SimpleNamespace(quantize=False)
        self._test, self._collected, self._first = test, collected, len(collected)

    def lower_and_run_model(
        self,
        model: torch.nn.Module,
        inputs: Inputs,
        generate_random_test_inputs: bool = True,
        dynamic_shapes: Any = None,
    ) -> None:
        calls = [cloned(inputs)]
        if generate_random_test_inputs:
            calls.append(tuple(torch.randn(x.shape).to(x.dtype) for x in inputs))
        name = f"{self._test}[{len(self._collected) - self._first}]"
        case = Case(name, model.eval(), calls, dynamic_shapes)
        # Like the suite's own runner, leave out a model that PyTorch rejects.
        with contextlib.suppress(Exception):
            case.in_pytorch(calls)
            self._collected.append(case)


class Plugin:
    def __init__(self) -> None:
        self.collected: list[Case] = []

    @pytest.fixture
    def test_runner(self, request: pytest.FixtureRequest) -> _Runner:
        torch.manual_seed(0)
        return _Runner(request.node.name.removeprefix("test_"), self.collected)


def cases() -> Iterator[Case]:
    plugin = Plugin()
    options = ["--noconftest", "--quiet", "--disable-warnings", "-p", "no:cacheprovider"]
    with contextlib.redirect_stdout(sys.stderr):
        status = pytest.main([*options, "--pyargs", _SUITE], plugins=[plugin])
    if status != pytest.ExitCode.OK:
        raise RuntimeError(f"pytest could not gather the models of {_SUITE}.")
    return iter(plugin.collected)
