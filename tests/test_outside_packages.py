"""Tests of what plugin authors start from: `new-backend`, the guide and the examples."""

import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from lowerdeck.cli import main
from tests.outside_packages import install_and_test


def new_backend(name, folder, status=0):
    result = CliRunner().invoke(main, ["new-backend", name, "-o", str(folder)])
    assert result.exit_code == status, result.output
    return result


def follow_guide(guide, folder):
    """Append each of the guide's code blocks to the file that its first line names."""
    blocks = re.findall(r"```python\n# (\S+)\n(.*?)```", guide, re.DOTALL)
    assert len(blocks) == guide.count("```python")
    for name, code in blocks:
        with (folder / name).open("a") as file:
            file.write(f"\n\n{code}")


def test_each_installs_and_passes_its_own_tests(tmp_path, pytestconfig):
    root = pytestconfig.rootpath
    fresh, guided = tmp_path / "fresh", tmp_path / "guided"
    new_backend("my-npu2", fresh)
    new_backend("acme", guided)
    follow_guide((root / "docs/writing-a-backend.md").read_text(), guided)
    examples = [path.parent for path in root.glob("examples/*/pyproject.toml")]
    output = install_and_test([fresh, guided, *examples], tmp_path)
    covered = dict(re.findall(r"Coverage of (\S+) in float32: (\d+) of", output))
    assert int(covered["acme"]) > int(covered["my-npu2"]) >= 35
    assert int(covered["onnx"]) >= 30


def test_the_new_package_is_clean(tmp_path):
    new_backend("acme", tmp_path / "acme")
    for check in (["check"], ["format", "--check"]):
        command = [sys.executable, "-m", "ruff", *check, "--isolated", "--line-length", "100", "."]
        subprocess.run(command, cwd=tmp_path / "acme", check=True)


def test_the_example_backend_is_short(pytestconfig):
    sources = pytestconfig.rootpath.glob("examples/onnx-backend/src/**/*.py")
    assert 100 < sum(len(path.read_text().splitlines()) for path in sources) < 200


@pytest.mark.parametrize(
    ("name", "status", "message"),
    [("My Backend", 2, "lower-case"), ("../up", 2, "lower-case"), ("xnnpack", 1, "already has")],
)
def test_a_bad_name_writes_nothing(tmp_path, name, status, message):
    assert message in new_backend(name, tmp_path / "new", status).output
    assert not list(tmp_path.iterdir())


def test_an_existing_folder_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already exists" in new_backend("acme", tmp_path, status=1).output
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
