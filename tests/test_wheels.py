"""The built wheels, installed outside the checkout with only what they declare that they need."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from lowerdeck.testing import assert_close


@pytest.fixture(scope="module")
def wheels(tmp_path_factory, pytestconfig):
    """Each package's wheel by its folder's name, built by way of its source archive."""
    built = {}
    for manifest in pytestconfig.rootpath.glob("packages/*/pyproject.toml"):
        folder = tmp_path_factory.mktemp("dist")
        command = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, manifest.parent]
        subprocess.run(command, check=True)
        [built[manifest.parent.name]] = folder.glob("*.whl")
    return built


class Environment:
    """A new virtual environment. Dependencies are linked from this one, to spare the download."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root = root
        self.site = Path(sysconfig.get_path("purelib", vars={"base": root}))

    def install(self, wheel, extra=""):
        [info] = metadata.distributions(path=[str(wheel)])
        self._link_dependencies(info, extra, seen=set())
        pip = [sys.executable, "-m", "pip", "--python", self.root / "bin/python"]
        subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)

    def _link_dependencies(self, distribution, extra, seen):
        for needed in map(Requirement, distribution.requires or ()):
            applies = not needed.marker or needed.marker.evaluate({"extra": extra})
            if not applies or needed.name in seen or needed.name.startswith("lowerdeck"):
                continue
            seen.add(needed.name)
            dependency = metadata.distribution(needed.name)
            assert needed.specifier.contains(dependency.version, prereleases=True), needed
            for entry in {file.parts[0] for file in dependency.files} - {"..", "__pycache__"}:
                if not (self.site / entry).exists():
                    (self.site / entry).symlink_to(dependency.locate_file(entry))
            for its_extra in needed.extras or {""}:
                self._link_dependencies(dependency, its_extra, seen)

    def lowerdeck(self, *arguments, status=0):
        result = subprocess.run(
            [self.root / "bin/lowerdeck", *arguments],
            cwd=self.root,
            env=os.environ | {"PYTHONPATH": ""},
            capture_output=True,
            text=True,
        )
        assert result.returncode == status, result.stderr
        assert "Traceback" not in result.stderr
        return result


@pytest.fixture
def with_core(wheels, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheels["core"])
    return environment


def test_every_wheel_ships_its_licence_and_types_and_no_tests(wheels, pytestconfig):
    assert {"core", "backend-xnnpack"} <= set(wheels)
    for wheel in wheels.values():
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
            [licence] = [archive.read(name) for name in names if name.endswith("/LICENSE")]
        assert licence == (pytestconfig.rootpath / "LICENSE").read_bytes()
        assert any(name.endswith("/py.typed") for name in names)
        assert all(name.startswith("lowerdeck") for name in names)


def test_core_alone_says_to_install_a_backend(with_core, scorer_pt2):
    assert "No backend is installed" in with_core.lowerdeck("targets").stdout
    error = with_core.lowerdeck("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", status=1)
    assert "No backend is installed" in error.stderr
    assert "lowerdeck-<backend>" in error.stderr
    assert not (with_core.root / "m.pte").exists()


def test_compiling_needs_no_runtime_and_running_asks_for_it(
    with_core, wheels, scorer, scorer_pt2, load_in_runtime
):
    _, inputs, expected = scorer
    with_core.install(wheels["backend-xnnpack"])
    with_core.lowerdeck("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte")
    assert_close(load_in_runtime(with_core.root / "m.pte")(*inputs), expected)

    np.savez(with_core.root / "inputs.npz", *(tensor.numpy() for tensor in inputs))
    error = with_core.lowerdeck("run", "m.pte", "inputs.npz", status=1)
    assert "lowerdeck-xnnpack[run]" in error.stderr


def test_the_run_extra_brings_the_runtime(with_core, wheels, scorer_pt2):
    with_core.install(wheels["backend-xnnpack"], extra="run")
    result = with_core.lowerdeck("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", "--verify")
    assert "Matches PyTorch" in result.stdout
