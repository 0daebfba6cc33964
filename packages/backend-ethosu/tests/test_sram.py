"""The SRAM figure and `sram_budget` count all that a format and a memory mode put in SRAM."""

import re

import pytest
import torch
from torch import nn

import lowerdeck as ld

U55, U85 = "ethos-u55-128", "ethos-u85-256"
FORMATS = ("pte", "tflite", "c")
FLOAT_INPUT_BYTES, WEIGHT_BYTES = 4 * 3 * 24 * 24, 16 * 11 * 11 * 24


@pytest.fixture(scope="module")
def compile_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 2), nn.Flatten(), nn.Linear(16 * 11 * 11, 24))
    image = torch.rand(1, 3, 24, 24)
    exported = torch.export.export(model.eval(), (image,))

    def compile_for(target, format, io=None, **options):
        quantize, options = ld.Quantize("int8", [(image,)], io=io), {"format": format, **options}
        return ld.compile(exported, target=target, quantize=quantize, options=options).report

    return compile_for


def figure(report, name="sram_bytes"):
    return report.to_dict()["estimate"][name]


@pytest.mark.parametrize("format", FORMATS)
def test_each_memory_mode_counts_its_own_areas(compile_model, format):
    shared = compile_model(U85, format)
    assert shared.settings["memory_mode"] == "Shared_Sram"
    scratch = figure(shared, "npu_scratch_bytes")
    # Only ExecuTorch keeps the NPU's scratch apart from the arena, and aligns it in a pool.
    assert figure(shared) == shared.memory.arena_bytes + (scratch + 16) * (format == "pte")
    assert max(scratch, FLOAT_INPUT_BYTES * 5 // 4) <= figure(shared) < WEIGHT_BYTES

    only = compile_model(U85, format, memory_mode="Sram_Only")
    assert figure(only) >= only.memory.arena_bytes + figure(only, "flash_bytes") > WEIGHT_BYTES

    dedicated = compile_model(U85, format, memory_mode="Dedicated_Sram_256KB")
    assert figure(dedicated) == figure(dedicated, "npu_fast_scratch_bytes") > 0


@pytest.mark.parametrize(
    ("format", "target", "mode"),
    [*((each, U55, "Shared_Sram") for each in FORMATS), ("c", U85, "Sram_Only")],
)
def test_a_budget_is_kept_or_the_error_gives_the_least_that_fits(
    compile_model, format, target, mode
):
    with pytest.raises(ld.UnsupportedError, match="`sram_budget` allows 4096 bytes") as refusal:
        compile_model(target, format, memory_mode=mode, sram_budget=4096)
    least = int(re.search(r"runs in is (\d+)", str(refusal.value))[1])
    assert figure(compile_model(target, format, memory_mode=mode, sram_budget=least)) == least
    with pytest.raises(ld.UnsupportedError, match=f"runs in is {least} bytes"):
        compile_model(target, format, memory_mode=mode, sram_budget=least - 1)


def test_a_folder_with_integer_io_needs_only_the_npus_scratch(compile_model):
    report = compile_model(U55, "c", io="int8")
    assert 0 <= figure(report) - figure(report, "npu_scratch_bytes") < 32
    assert not report.kernel_calls
