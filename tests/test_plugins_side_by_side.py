"""Tests of plugins beside the installed backends, each in a new process."""

import os
import subprocess
import sys

ACME_PLUGIN = '''
from lowerdeck.ir import operator

LOWERDECK_INTERFACE = 1

@operator(lambda x: x)
def requantize(x):
    """Has the name of an operator of the HiFi backend."""
    return x
'''

COMPILE_FOR_HIFI = """
import torch
import lowerdeck as ld
from lowerdeck.ir.op import REGISTRY
from lowerdeck.testing import as_module

inputs = torch.randn(8), 3 * torch.randn(8)
model = as_module(lambda x, y: torch.cat([x, y]))
program = ld.compile(model, inputs, "hifi4", quantize=ld.Quantize("int8", [inputs]))
assert program.verify().ok
assert {"acme.requantize", "lowerdeck_hifi.requantize"} <= REGISTRY.keys()
"""

LIST_PLUGINS = """
import sys
from lowerdeck import plugins

for target in plugins.targets().values():
    plugins.lowerings(target), plugins.find_serializer(target), plugins.find_runner(target)
print(*sys.modules)
"""


def run_python(code, *folders):
    """Run code with more folders on its path, and return its output. No plugin may be set aside."""
    path = os.pathsep.join(filter(None, [*map(str, folders), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "PluginWarning" not in result.stderr
    return result.stdout


def test_a_plugin_that_defines_requantize_works_beside_hifi(tmp_path):
    (tmp_path / "acme.py").write_text(ACME_PLUGIN)
    info = tmp_path / "acme-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[lowerdeck]\nacme = acme\n")
    run_python(COMPILE_FOR_HIFI, tmp_path)


def test_listing_the_plugins_imports_no_toolchain():
    packages = {module.partition(".")[0] for module in run_python(LIST_PLUGINS).split()}
    assert {"lowerdeck_ethosu", "lowerdeck_tosa", "lowerdeck_xnnpack"} <= packages
    assert not packages & {"ethosu", "executorch", "torchao", "tosa_tools"}
