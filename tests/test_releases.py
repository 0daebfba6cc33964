"""Programs written against a release, and files stored with it, keep working."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from lowerdeck.testing import assert_close
from tests.outside_packages import install_and_test
from tests.record_release import RELEASES, interface

each_release = pytest.mark.parametrize(
    "release", sorted(path.stem for path in RELEASES.glob("*.json"))
)


@each_release
def test_no_public_name_parameter_or_flag_is_gone(release):
    today = interface()
    promised = json.loads((RELEASES / f"{release}.json").read_text())
    assert promised.keys() - today.keys() == set()
    missing = {name: set(parts) - set(today[name]) for name, parts in promised.items()}
    assert {name: parts for name, parts in missing.items() if parts} == {}


@each_release
def test_stored_files_open_and_run(cli, release):
    shutil.unpack_archive(RELEASES / f"{release}.zip")
    paths = [outputs.with_suffix("") for outputs in Path().glob("*.*.npy")]
    assert {".pte", ".tosa", ".hifi"} <= {path.suffix for path in paths}
    for path in paths:
        assert json.loads(cli("inspect", path, "--json").stdout)
        cli("run", path, "inputs.npy", "-o", f"{path}.npz")
        (actual,) = np.load(f"{path}.npz").values()
        assert_close(torch.from_numpy(actual), torch.from_numpy(np.load(f"{path}.npy")))


@each_release
def test_the_example_plugins_of_the_release_pass_their_tests_unedited(tmp_path, release):
    shutil.unpack_archive(RELEASES / f"{release}-plugins.zip", tmp_path / "plugins")
    packages = sorted((tmp_path / "plugins").iterdir())
    assert {"blur-plugin", "onnx-backend"} <= {package.name for package in packages}
    install_and_test(packages, tmp_path)
