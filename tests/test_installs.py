"""The packages, installed outside the checkout with only what they declare that they need."""

import json
import os
import shutil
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

BACKENDS = {
    "backend-xnnpack": ["-t", "xnnpack"],
    "backend-tosa": ["-t", "tosa"],
    "backend-ethosu": ["-t", "ethos-u85-256", "--quantize", "int8", "--calibration", "inputs.npz"],
    "backend-hifi": ["-t", "hifi4"],
}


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


@pytest.fixture(scope="module")
def repository(tmp_path_factory, pytestconfig):
    """The URL of a git repository that holds the packages as they are now."""
    root = tmp_path_factory.mktemp("repository")
    shutil.copytree(pytestconfig.rootpath / "packages", root / "packages")
    shutil.copy(pytestconfig.rootpath / ".gitignore", root)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--message", "Packages"]):
        subprocess.run([*git, *command], cwd=root, check=True, capture_output=True)
    return f"git+{root.as_uri()}"


def metadata_of(wheel):
    [info] = metadata.distributions(path=[str(wheel)])
    return info


def needed_packages(package, wheels):
    """The folder names of a package and of those of ours that it requires."""
    by_name = {metadata_of(wheel).name: folder for folder, wheel in wheels.items()}
    required = (Requirement(each).name for each in metadata_of(wheels[package]).requires)
    ours = (needed_packages(by_name[name], wheels) for name in required if name in by_name)
    return {package}.union(*ours)


class Environment:
    """A new virtual environment. Dependencies are linked from this one, to spare the download."""

    def __init__(self, root):
        venv.create(root, symlinks=True)
        self.root = root
        self.site = Path(sysconfig.get_path("purelib", vars={"base": root}))

    def install(self, wheel, extra=""):
        self.link_dependencies(wheel, extra)
        self.pip_install("--no-deps", "--no-index", wheel)

    def pip_install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.root / "bin/python"]
        subprocess.run([*pip, "install", *arguments], check=True)

    def link_dependencies(self, wheel, extra=""):
        self._link_dependencies(metadata_of(wheel), extra, seen=set())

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
    assert set(wheels) <= {"core", *BACKENDS}
    for wheel in wheels.values():
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
            [licence] = [archive.read(name) for name in names if name.endswith("/LICENSE")]
        assert licence == (pytestconfig.rootpath / "LICENSE").read_bytes()
        assert any(name.endswith("/py.typed") for name in names)
        assert all(name.startswith("lowerdeck") for name in names)


def test_every_backend_declares_the_core_versions_that_it_works_with(wheels):
    core = metadata_of(wheels["core"])
    for package in wheels.keys() - {"core"}:
        required = map(Requirement, metadata_of(wheels[package]).requires)
        [versions] = [each.specifier for each in required if each.name == core.name]
        assert core.version in versions
        assert {each.operator for each in versions} == {">=", "<"}


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheels", "git"])
@pytest.mark.parametrize("package", BACKENDS)
def test_a_backend_alone(wheels, repository, tmp_path, scorer, scorer_pt2, package, source):
    environment, needed = Environment(tmp_path), needed_packages(package, wheels)
    for each in needed:
        environment.link_dependencies(wheels[each])
    if source == "wheels":
        folders = (f"--find-links={wheel.parent}" for wheel in wheels.values())
        environment.pip_install("--no-index", *folders, metadata_of(wheels[package]).name)
    else:
        environment.pip_install(*(f"{repository}#subdirectory=packages/{each}" for each in needed))

    families = json.loads(environment.lowerdeck("targets", "--families", "--json").stdout)
    assert ("xnnpack" in families) == (package == "backend-xnnpack")
    np.savez(tmp_path / "inputs.npz", *(tensor.numpy() for tensor in scorer[1]))
    environment.lowerdeck("compile", scorer_pt2, *BACKENDS[package], "-o", "compiled")
    assert (
        len(json.loads(environment.lowerdeck("inspect", "compiled", "--json").stdout)["inputs"])
        == 2
    )


def test_core_alone_says_to_install_a_backend(with_core, scorer_pt2):
    assert "No backend is installed" in with_core.lowerdeck("targets").stdout
    error = with_core.lowerdeck("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", status=1)
    assert "No backend is installed" in error.stderr
    assert "lowerdeck-<backend>" in error.stderr
    assert not (with_core.root / "m.pte").exists()
    with_core.lowerdeck("new-backend", "acme")
    assert (with_core.root / "lowerdeck-acme/src/lowerdeck_acme/plugin.py").exists()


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


@pytest.mark.long
def test_the_run_extra_brings_the_runtime(with_core, wheels, scorer_pt2):
    with_core.install(wheels["backend-xnnpack"], extra="run")
    result = with_core.lowerdeck("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", "--verify")
    assert "Matches PyTorch" in result.stdout
