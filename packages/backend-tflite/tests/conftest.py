"""Fixtures that seed torch, and that run `litert` files without the XNNPACK delegate."""

import functools

import pytest
import torch

from lowerdeck import plugins, tflite


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def without_xnnpack(monkeypatch):
    load = functools.partial(tflite.LiteRtInterpreter, uses_xnnpack=False)
    runner = tflite.tflite_runner("builtin-kernels", tflite.LITERT, load)
    monkeypatch.setattr(plugins, "find_runner", lambda target: runner)


@pytest.fixture(params=["litert", "litert without XNNPACK", "tflite-micro"])
def target(request):
    """The name of each target, and of `litert` once more on its builtin kernels alone."""
    if request.param.endswith("without XNNPACK"):
        request.getfixturevalue("without_xnnpack")
    return request.param.split()[0]


@pytest.fixture
def saved(tmp_path):
    """A function that saves a program, and returns the file's path."""

    def save(program):
        program.save(path := tmp_path / "model.tflite")
        return path

    return save
