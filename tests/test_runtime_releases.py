"""A file is right from the release of the runtime that it names, and older ones refuse it."""

import json

import pytest
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close
from lowerdeck.testing.checks import SCHEME_TOLERANCES
from phone.process import Settings

OLDEST = "1.2.0"
# Releases before 1.4.1 need a torch of their own, which takes gigabytes.
RELEASES = [
    *(pytest.param(each, marks=pytest.mark.long) for each in ("1.0.1", OLDEST, "1.3.1")),
    "1.4.1",
    "1.6.0",
]


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.AvgPool2d(3, 1, 1, count_include_pad=False),
        nn.ConvTranspose2d(8, 4, 3, 2),
    )


MODELS = {
    "convolutions": (convolutions, None),
    "convolutions in fp16": (convolutions, "fp16"),
    "convolutions in int8": (convolutions, "int8"),
    "norm": (lambda: nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 4), nn.GELU()), "dynamic-int8"),
    "argmax": (lambda: as_module(lambda x: x.argmax(-1)), None),
    "sine": (lambda: as_module(torch.sin), None),
    "adaptive pool": (lambda: as_module(lambda x: F.adaptive_avg_pool2d(x, 5)), None),
}


@pytest.fixture(scope="module", params=MODELS)
def saved(request, tmp_path_factory):
    torch.manual_seed(0)
    build, scheme = MODELS[request.param]
    model, x = build().eval().requires_grad_(False), randn(1, 3, 12, 12)
    program = ld.compile(model, (x,), "xnnpack", quantize=scheme and ld.Quantize(scheme, [(x,)]))
    program.save(path := tmp_path_factory.mktemp("releases") / "model.pte")
    needed = Version(program.report.minimum_runtime.removeprefix("ExecuTorch "))
    return path, needed, x, model(x), SCHEME_TOLERANCES.get(scheme, 1e-4)


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_runs_a_file_right_or_is_too_old_to_load_it(saved, release, phone_with):
    path, needed, x, expected, tolerance = saved
    with phone_with(Settings(release=release)).open(path) as module:
        # A release that is too old may have all that this file needs. If not, it must say so.
        if Version(release) < needed and (error := load_error(module)):
            assert "The runtime gave error" in error
        else:
            assert_close(module.run("forward", x), expected, tolerance)


def load_error(module):
    """Load `forward`, and return the runtime's error message if that fails."""
    try:
        module.load("forward")
    except RuntimeError as error:
        return str(error)
    return None


def test_the_report_and_inspect_name_the_release(cli, scorer_pt2):
    compiled = cli("compile", scorer_pt2, "--target", "xnnpack", "-o", "model.pte")
    assert f"Runtime: ExecuTorch {OLDEST} or later" in compiled.output
    inspected = json.loads(cli("inspect", "model.pte", "--json").output)
    assert inspected["minimum_runtime"] == f"ExecuTorch {OLDEST}"
