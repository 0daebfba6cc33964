"""Tests of the built packages, each installed outside the checkout with only its dependencies."""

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
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from models.checkpoints import save_checkpoint

BACKENDS = {
    "backend-xnnpack": ["-t", "xnnpack"],
    "backend-tosa": ["-t", "tosa"],
    "backend-ethosu": ["-t", "ethos-u85-256", "--quantize", "int8", "--calibration", "inputs.npz"],
    "backend-tflite": ["-t", "litert"],
    "backend-hifi": ["-t", "hifi4"],
}
INT8_TOLERANCE = 0.03  # About four quantization steps of an output between -1 and 1.


@pytest.fixture(scope="module")
def wheels(tmp_path_factory, pytestconfig):
    """Build each package's wheel from its source archive, and return them by folder name."""
    built = {}
    for manifest in pytestconfig.rootpath.glob("packages/*/pyproject.toml"):
        folder = tmp_path_factory.mktemp("dist")
        command = [sys.executable, "-m", "build", "--no-isolation", "-o", folder, manifest.parent]
        subprocess.run(command, check=True)
        [built[manifest.parent.name]] = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def repository(tmp_path_factory, pytestconfig):
    """Return the URL of a git repository that holds the packages as they are now."""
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
    """Return the folder names of a package and of all our packages that it requires."""
    by_name = {metadata_of(wheel).name: folder for folder, wheel in wheels.items()}
    required = (Requirement(each).name for each in metadata_of(wheels[package]).requires)
    ours = (needed_packages(by_name[name], wheels) for name in required if name in by_name)
    return {package}.union(*ours)


class Environment:
    """A new virtual environment. Dependencies are linked from this one, to spare the download."""

    def __init__(self, root, wheels):
        venv.create(root, symlinks=True)
        self.root, self.wheels = root, wheels
        self.site = Path(sysconfig.get_path("purelib", vars={"base": root}))

    def install_from_wheels(self, package, extra=""):
        """Ask pip for one package by name, so that it finds our others by the declared pins."""
        self._link_dependencies_of(package, extra)
        folders = (f"--find-links={wheel.parent}" for wheel in self.wheels.values())
        self._pip_install("--no-index", *folders, metadata_of(self.wheels[package]).name)

    def install_from_git(self, package, repository):
        self._link_dependencies_of(package)
        needed = needed_packages(package, self.wheels)
        self._pip_install(*(f"{repository}#subdirectory=packages/{each}" for each in needed))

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
        assert "is not used" not in result.stderr
        return result

    def _pip_install(self, *arguments):
        pip = [sys.executable, "-m", "pip", "--python", self.root / "bin/python"]
        command = [*pip, "install", "--no-compile", *arguments]
        # With the checkout on its path, pip could take our packages as installed already.
        subprocess.run(command, env=os.environ | {"PYTHONPATH": ""}, check=True)

    def _link_dependencies_of(self, package, extra=""):
        for each in needed_packages(package, self.wheels):
            self._link(metadata_of(self.wheels[each]), extra, seen=set())

    def _link(self, distribution, extra, seen):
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
                self._link(dependency, its_extra, seen)


@pytest.fixture
def environment(wheels, tmp_path, scorer):
    """Return an empty environment, with the inputs of the `scorer` model in `inputs.npz`."""
    np.savez(tmp_path / "inputs.npz", *(tensor.numpy() for tensor in scorer[1]))
    return Environment(tmp_path, wheels)


def test_every_wheel_ships_its_licence_and_types_and_no_tests(wheels, pytestconfig):
    for wheel in wheels.values():
        with zipfile.ZipFile(wheel) as archive:
            names = archive.namelist()
            [licence] = [archive.read(name) for name in names if name.endswith("/LICENSE")]
        assert licence == (pytestconfig.rootpath / "LICENSE").read_bytes()
        assert any(name.endswith("/py.typed") for name in names)
        assert all(name.startswith("lowerdeck") for name in names)


def test_no_two_wheels_ship_the_same_file(wheels):
    """Several wheels add to the folder `lowerdeck`, and uninstalling one must spare the others."""
    files = [str(file) for wheel in wheels.values() for file in metadata_of(wheel).files]
    assert len(files) == len(set(files))


def test_every_package_pins_the_others_to_their_current_minor_releases(wheels):
    packages = list(map(metadata_of, wheels.values()))
    versions = {package.name: Version(package.version) for package in packages}
    pins = {
        name: SpecifierSet(f">={each.major}.{each.minor},<{each.major}.{each.minor + 1}")
        for name, each in versions.items()
    }
    for package in packages:
        required = map(Requirement, package.requires)
        ours = {each.name: each.specifier for each in required if each.name in pins}
        assert ours == {name: pins[name] for name in ours}, package.name
        assert ("lowerdeck" in ours) == (package.name != "lowerdeck")


def test_every_backend_is_among_those_installed_alone(wheels):
    backends = {
        package
        for package, wheel in wheels.items()
        if metadata_of(wheel).entry_points.select(group="lowerdeck")
    }
    assert backends - {"pretrained"} == BACKENDS.keys()


@pytest.mark.parametrize("source", ["wheels", pytest.param("git", marks=pytest.mark.long)])
@pytest.mark.parametrize("package", BACKENDS)
def test_a_backend_installed_alone_compiles_a_model(
    environment, cli, scorer, scorer_pt2, request, package, source
):
    if source == "wheels":
        environment.install_from_wheels(package)
    else:
        environment.install_from_git(package, request.getfixturevalue("repository"))
    environment.lowerdeck("compile", scorer_pt2, *BACKENDS[package], "-o", "compiled")

    # The new environment has no runtime, so this one runs the file.
    cli("run", "compiled", "inputs.npz", "-o", "outputs.npz")
    (actual,) = np.load("outputs.npz").values()
    tolerance = INT8_TOLERANCE if "--quantize" in BACKENDS[package] else 1e-5
    np.testing.assert_allclose(actual, scorer[2], atol=tolerance)


def test_core_alone_says_to_install_a_backend(environment, scorer_pt2):
    environment.install_from_wheels("core")
    assert "No backend is installed" in environment.lowerdeck("targets").stdout
    error = environment.lowerdeck("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", status=1)
    assert "No backend is installed" in error.stderr
    assert "lowerdeck-<backend>" in error.stderr
    assert not (environment.root / "m.pte").exists()
    environment.lowerdeck("new-backend", "acme")
    assert (environment.root / "lowerdeck-acme/src/lowerdeck_acme/plugin.py").exists()


def test_running_without_the_runtime_names_the_extra_that_brings_it(environment, cli, scorer_pt2):
    environment.install_from_wheels("backend-xnnpack")
    cli("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte")
    error = environment.lowerdeck("run", "m.pte", "inputs.npz", status=1)
    assert "lowerdeck-xnnpack[run]" in error.stderr


@pytest.mark.long
def test_the_run_extra_brings_the_runtime(environment, scorer_pt2):
    environment.install_from_wheels("backend-xnnpack", extra="run")
    result = environment.lowerdeck(
        "compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", "--verify"
    )
    assert "Matches PyTorch" in result.stdout


@pytest.mark.long
def test_the_plugin_for_pretrained_models_needs_only_a_backend(environment):
    for package in ("pretrained", "backend-xnnpack"):
        environment.install_from_wheels(package)
    save_checkpoint(environment.root / "model", "LlamaForCausalLM")
    command = "pretrained", "model", "-t", "xnnpack"
    assert "lowerdeck-xnnpack[run]" in environment.lowerdeck(*command, status=1).stderr
    environment.lowerdeck(*command, "--no-verify")
    assert {"model.pte", "tokenizer.json"} <= {path.name for path in environment.root.iterdir()}
