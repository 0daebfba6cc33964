"""Functions with jumps or steep slopes, on the targets that compute with integers."""

import pytest
import torch
import torch.nn.functional as F

import lowerdeck as ld
from lowerdeck.testing import as_module

STEP_FUNCTIONS = {
    "floor_div": lambda x: x // 0.144,
    "remainder": lambda x: x % 0.7,
    "sign": torch.sign,
    "several_jumps_between_entries": lambda x: (x * 150).round(),
    "floor": torch.floor,
    "ceil_of_a_curve": lambda x: (x.sigmoid() * 9).ceil(),
    "fraction": torch.frac,
    "comparison": lambda x: (x > 0.3).float(),
    "hardshrink": F.hardshrink,
    "branches": lambda x: torch.where(x < -1.1, x.sin(), 2 - x),
    "through_an_integer": lambda x: (x * 3).int().float(),
    "steep_sigmoid": lambda x: (x * 900 - 700).sigmoid(),
    "narrow_bump": lambda x: (-((x * 100 - 30) ** 2)).exp(),
    "more_jumps_than_pieces": lambda x: x % 0.001,
}
QUICK = ("floor_div", "remainder", "sign", "several_jumps_between_entries", "steep_sigmoid")


def compile_for_every_input(function, target):
    """Return a program, and the inputs that its 16-bit integers represent."""
    example = torch.linspace(-4, 4, 2**16).view(1, 64, 64, 16)
    quantize = ld.Quantize("int16x8", [(example,)], ranges="minmax", io="int16", check=False)
    program = ld.compile(as_module(function), (example,), target, quantize=quantize)
    scale = program.report.to_dict()["inputs"][0]["scale"]
    return program, (torch.arange(-(2.0**15), 2**15, dtype=torch.float64) * scale).view_as(example)


@pytest.mark.parametrize("target", ["tosa", "hifi4", "ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize(
    "name",
    [x if x in QUICK else pytest.param(x, marks=pytest.mark.long) for x in STEP_FUNCTIONS],
)
def test_no_result_lies_between_two_steps(name, target):
    function = STEP_FUNCTIONS[name]
    program, inputs = compile_for_every_input(function, target)
    expected = function(inputs.float())
    errors = (program.run(inputs.float()) - expected).abs()
    # The lowest integer lies just outside the calibrated range.
    assert errors.flatten()[1:].max() < 3e-4 * expected.abs().max()
    # No Ethos-U can gather so many elements.
    gathers_on_the_cpu = name == "more_jumps_than_pieces" and target.startswith("ethos")
    assert bool(program.report.fallbacks) == gathers_on_the_cpu


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("target", ["tosa", "hifi4"])
def test_a_rounded_value_casts_to_the_same_integer(target, scheme):
    def model(x):
        return x.floor().long(), (x.round().clamp(-7, 9) + 1).int(), x.ceil() == 3

    x = torch.arange(-15, 15) + 0.25
    quantize = ld.Quantize(scheme, [(x,)], io="int16", check=False)
    program = ld.compile(as_module(model), (x,), target, quantize=quantize)
    torch.testing.assert_close(program.run(x), model(x))


@pytest.mark.parametrize("target", ["tosa", "hifi4"])
def test_remainder_and_quotient_of_two_tensors_need_no_floats(target):
    def model(x, y):
        return x % y, x // y

    y = torch.tensor([-1.7, -0.6, 0.9, 2.3]).expand(12, 4)
    x = y * (torch.arange(-6, 6)[:, None] + 0.4)
    quantize = ld.Quantize("int16x8", [(x, y)], io="int16")
    program = ld.compile(as_module(model), (x, y), target, quantize=quantize)
    torch.testing.assert_close(program.run(x, y), model(x, y), atol=2e-3, rtol=0)
    assert not any(name.endswith("f32") for name in program.report.kernel_calls)
    assert not program.report.quantization.needs_floats


@pytest.mark.parametrize("target", ["tosa", "hifi4"])
def test_the_report_names_what_an_integer_file_computes_in_float(target):
    def model(x, y):
        return torch.fmod(x, y), (x * x.sigmoid()).sin() * 2

    inputs = torch.linspace(1, 2, 20), torch.full((20,), 0.9)
    quantize = ld.Quantize("int8", [inputs], io="int8")
    report = ld.compile(as_module(model), inputs, target, quantize=quantize).report
    (layer,) = report.quantization.needs_floats
    assert layer.startswith("fmod")
    assert f"rest of the file is integer:\n  {layer}" in str(report)
