"""What only a new process shows: which modules get imported, and what the hash seed changes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

MODELS = ["resnet8", "rnnt", "baby_llama", "lstm"]

COMPILE_MODELS = """
import hashlib, json, pathlib, sys
import lowerdeck as ld
from models import zoo

path, digests = pathlib.Path(sys.argv[1]), {}
for name in sys.argv[2:]:
    model, make_inputs = zoo.load(name)
    ld.compile(model, make_inputs(), target="xnnpack").save(path)
    digests[name] = hashlib.sha256(path.read_bytes()).hexdigest()
print(json.dumps({"digests": digests, "modules": list(sys.modules)}))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pytestconfig):
    """Compile the models in two processes that differ in hash seed and in the models' order."""

    def run(hash_seed, names):
        path = tmp_path_factory.mktemp("seeded") / "model.pte"
        output = subprocess.check_output(
            [sys.executable, "-c", COMPILE_MODELS, path, *names],
            cwd=pytestconfig.rootpath,
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
        )
        return json.loads(output)

    return run("1", MODELS), run("2", MODELS[::-1])


def test_same_input_gives_same_bytes(runs):
    first, second = (run["digests"] for run in runs)
    assert list(first) == MODELS
    assert first == second


def test_compiling_imports_no_peer(runs):
    packages = {module.partition(".")[0] for module in runs[0]["modules"]}
    assert "lowerdeck_xnnpack" in packages
    assert not packages & {"executorch", "torchao"}


def test_help_imports_no_torch():
    result = subprocess.run(
        [Path(sys.executable).with_name("lowerdeck"), "--help"],
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not {"torch", "transformers"} & imported
    assert {"compile", "run", "inspect", "targets", "ops", "pretrained"} <= set(
        result.stdout.split()
    )
