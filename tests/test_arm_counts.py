"""The counter of Arm instructions, and the cost figures and files of `tune_for="arm"`."""

import contextlib
import functools
import math

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import check
from lowerdeck_xnnpack.speed import arm
from phone.counting import DOT_PRODUCT, I8MM, IN_ORDER, CountingPhone
from phone.process import Settings
from phone.runner import running_on

FOR_ARM = {"tune_for": "arm"}
DIRECT = {"winograd": False, "patches": False}
HEAP_NOISE = 100
"""A call allocates a little, and how many instructions that takes depends on earlier files."""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def counter():
    """Return a function from the arguments of `CountingPhone` to one shared process."""
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda *core: stack.enter_context(CountingPhone(*core)))


@pytest.fixture
def saved(tmp_path):
    """Return a function that compiles a model to a new file."""

    def save(model, x, **settings):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.pte"
        ld.compile(model.eval(), (x,), "xnnpack", **settings).save(path)
        return path

    return save


def image(channels, height, width):
    return randn(1, channels, height, width).contiguous(memory_format=torch.channels_last)


def test_a_count_repeats_and_leaves_out_loading(counter, saved):
    x = randn(1, 512)
    path = saved(nn.Linear(512, 512), x)
    first, second = (counter(DOT_PRODUCT).count(path, [x]).instructions for _ in range(2))
    assert first == pytest.approx(second, abs=HEAP_NOISE)
    # An instruction makes at most four products, and packing would take one or more a weight.
    assert 512 * 512 / 4 < first < 512 * 512 * 0.6


def test_skipping_products_keeps_the_count_and_only_that(counter, saved):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.GELU(), nn.Flatten(), nn.Linear(288, 5)).eval()
    x = randn(1, 4, 8, 8)
    path, skipping, computing = saved(model, x), counter(DOT_PRODUCT), counter(DOT_PRODUCT, False)
    expected = computing.count(path, [x]).instructions
    assert skipping.count(path, [x]).instructions == pytest.approx(expected, abs=HEAP_NOISE)
    for phone, is_right in ((computing, True), (skipping, False)):
        with phone.open(path) as module:
            assert torch.allclose(module.run("forward", x)[0], model(x), atol=1e-5) == is_right


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8"])
def test_each_core_runs_the_int8_kernels_of_its_extension(counter, saved, scheme):
    x = randn(16, 64)
    path = saved(nn.Linear(64, 32), x, quantize=ld.Quantize(scheme, [(x,)]))
    products = 16 * 64 * 32
    # One SDOT makes 16 products, and one SMMLA 32.
    assert counter(DOT_PRODUCT).count(path, [x])[1:] == (products // 16, 0)
    assert counter(I8MM).count(path, [x])[1:] == (0, products // 32)
    assert counter(IN_ORDER).count(path, [x])[1:] == (0, 0)


@pytest.mark.parametrize(
    ("inputs", "outputs", "window", "groups"),
    [
        (64, 64, (1, 1), 1),
        (32, 20, (3, 3), 1),
        (3, 32, (5, 5), 1),
        (96, 96, (1, 3), 96),
        (96, 96, (3, 3), 96),
        (64, 64, (5, 5), 64),
    ],
)
def test_estimates_are_near_the_counts(counter, saved, inputs, outputs, window, groups):
    x, taps = image(inputs, 17, 20), math.prod(window)
    conv = nn.Conv2d(inputs, outputs, window, padding="same", groups=groups)
    path = saved(conv, x, options=FOR_ARM | DIRECT)
    if groups == 1:
        time = arm.ARM.time_of_convolution(17 * 20, (outputs, *window, inputs), taps > 1)
    else:
        time = arm.ARM.time_of_depthwise(17 * 20, inputs, taps)
    for core in (DOT_PRODUCT, I8MM):
        counted = counter(core).count(path, [x]).instructions
        assert time * arm.PER_PRODUCT == pytest.approx(counted, rel=0.12)


def _narrow_residual_layers():
    layers = [nn.Conv2d(3, 32, 3, padding=1), nn.ReLU()]
    layers += [each for _ in range(2) for each in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize(
    "build", [_narrow_residual_layers, lambda: nn.Conv2d(3, 96, 4, 4)], ids=["winograd", "patches"]
)
def test_a_tuned_file_is_right_on_arm_and_takes_fewer_instructions(
    counter, saved, phone_with, build
):
    model, x = build().eval(), randn(1, 3, 16, 16)
    with running_on(phone_with(Settings("cortex-a76"))):
        program = check(model, x, target="xnnpack", options=FOR_ARM)
    assert not program.report.kernel_calls
    tuned, direct = (saved(model, x, options=options) for options in (FOR_ARM, DIRECT))
    for phone in (counter(DOT_PRODUCT), counter(I8MM)):
        assert phone.count(tuned, [x]).instructions < 0.9 * phone.count(direct, [x]).instructions


def test_tuning_for_arm_runs_no_other_program(saved, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert saved(_narrow_residual_layers(), randn(1, 3, 8, 8), options=FOR_ARM).exists()
