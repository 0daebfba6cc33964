"""An exact root, power, logarithm or quotient stays exact, so that `floor` of it is right too."""

import math

import pytest
import torch

import lowerdeck as ld
from lowerdeck import testing
from phone.process import Settings
from phone.runner import running_on

WHOLE = torch.arange(1.0, 100)
EXPONENTS = torch.arange(-125.0, 127)
TENS = (10 ** torch.arange(-37, 38).double()).float()
INPUTS = WHOLE, WHOLE**2, WHOLE**3, 2**EXPONENTS, TENS, EXPONENTS


@pytest.fixture(params=["x86_64", "cortex-a76", "tosa", "hifi4", "litert", "tflite-micro"])
def target(request, phone_with):
    if request.param in ("tosa", "hifi4", "litert", "tflite-micro"):
        yield request.param
    else:
        with running_on(phone_with(Settings(request.param))):
            yield "xnnpack"


def exact_results(whole, squares, cubes, twos, tens, exponents):
    return (
        squares.sqrt(),
        (squares[:60] ** 2) ** 0.25,
        squares**1.5,
        twos[1::2].rsqrt(),
        twos.log2(),
        tens.log10(),
        exponents.exp2(),
        10 ** whole[:10],
        squares / whole,
        whole * 41 / 41,
    )


def test_exact_results_stay_exact(target):
    expected = (
        WHOLE,
        WHOLE[:60],
        WHOLE**3,
        2 ** (EXPONENTS[1::2] / -2),
        EXPONENTS,
        torch.arange(-37.0, 38),
        2**EXPONENTS,
        TENS[38:48],
        WHOLE,
        WHOLE,
    )
    program = ld.compile(testing.as_module(exact_results), INPUTS, target, strict=True)
    torch.testing.assert_close(program.run(*INPUTS), expected, rtol=0, atol=0)


def test_results_are_exact_before_floor_ceil_and_casts(target):
    def steps(whole, squares, cubes, twos, tens, exponents):
        def around(x):
            return torch.cat([x - 1, x, x + 1])

        return (
            around(squares).sqrt().int(),
            (around(cubes) ** (1 / 3)).floor(),
            around(twos[126:150]).log2().floor(),
            (around(twos[126:150]).log2() * 2).ceil(),
            around(tens[38:45]).log10().int() + 1,
            twos[125:].log2() % 2,
            squares**0.5 == whole,
            (whole[:20, None] ** whole[:4]).int(),
            (squares / whole).trunc(),
        )

    testing.check(steps, *INPUTS, target=target, fallbacks=None, tolerance=0)


def test_a_rounded_logarithm_runs_on_the_runtimes_kernel(on_phone):
    def buckets(distance):
        """Compute T5's buckets of relative positions, whose edges are at powers of two."""
        return (torch.log(distance / 8) / math.log(16) * 8).floor()

    distances = torch.arange(8.0, 300)
    program = testing.check(buckets, distances, target="xnnpack", fallbacks=["log"], tolerance=0)
    assert "is not rounded" in program.report.fallbacks[0].reasons[0]
