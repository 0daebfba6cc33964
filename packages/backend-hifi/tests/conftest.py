"""Fixtures that compile for HiFi, build the C with warnings as errors, and list its kernels."""

import os
import shlex
import subprocess
from collections import defaultdict

import pytest
import torch

from lowerdeck import testing

# Large constants are written as strings, which are longer than C99 guarantees to support.
WARNINGS = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-Wno-overlength-strings"]
SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def cc(monkeypatch):
    """Return the C compiler's command, and make warnings errors in the runner's builds too."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    monkeypatch.setenv("CC", shlex.join([*compiler, *WARNINGS]))
    return [*compiler, "-std=c99", *WARNINGS]


@pytest.fixture(scope="session")
def kernels_of():
    """Return a function that maps a program's PyTorch operators to their C kernels."""

    def collect(program):
        kernels = defaultdict(set)
        for layer in program.report.to_dict()["estimate"]["layers"]:
            kernels[layer["op"]].update(name.removeprefix("xa_nn_") for name in layer["kernels"])
        return dict(kernels)

    return collect


@pytest.fixture
def check(cc, kernels_of):
    """Return a `testing.check` for HiFi 4 that gives the C kernels of each operator."""

    def compare(model, *inputs, **options):
        return kernels_of(testing.check(model, *inputs, target="hifi4", **options))

    return compare


@pytest.fixture
def build_and_run(cc, tmp_path):
    """Return a function that builds C files into a program, runs it and gives its exit status."""

    def run(*arguments, sanitized=False):
        program = tmp_path / "program"
        flags = SANITIZERS if sanitized else []
        subprocess.run([*cc, *flags, *arguments, "-lm", "-o", program], check=True)
        # Nothing allocates, and the leak checker cannot run where tracing is forbidden.
        settings = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        return subprocess.run([program], env=settings).returncode

    return run


@pytest.fixture
def self_test(build_and_run, tmp_path):
    """Return a function that saves a program and gives the exit status of its self-test."""

    def run(program, *flags, sanitized=False):
        program.save(tmp_path / "saved")
        sources = sorted((tmp_path / "saved").glob("*.c"))
        return build_and_run("-DLOWERDECK_SELF_TEST_MAIN", *flags, *sources, sanitized=sanitized)

    return run
