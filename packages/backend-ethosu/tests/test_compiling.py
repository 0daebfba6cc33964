"""Every NPU, integer I/O, state, fallbacks, the search for a schedule, and the report."""

import re

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck_ethosu.npus import NPUS

U55, U85 = "ethos-u55-128", "ethos-u85-256"


@pytest.fixture(scope="module")
def cnn():
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1, groups=32)),
        *(nn.ReLU(), nn.Conv2d(32, 48, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        nn.Linear(48, 10),
    )
    image = torch.rand(1, 3, 40, 40).to(memory_format=torch.channels_last)
    exported = torch.export.export(model.eval(), (image,))

    def compile_cnn(target=U55, scheme="int8", io=None, **options):
        quantize = ld.Quantize(scheme, [(image,)], io=io)
        return ld.compile(exported, target=target, quantize=quantize, **options)

    return compile_cnn


def assert_right(program):
    assert all(output.error < 0.03 for output in program.verify().outputs)


def figures(program):
    estimate = program.report.to_dict()["estimate"]
    return estimate["npu_cycles"], estimate["sram_bytes"]


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("npu", NPUS)
def test_every_npu(cnn, npu, scheme):
    assert_right(cnn(npu, scheme, strict=True))


@pytest.mark.parametrize(
    ("scheme", "io"), [("int8", "int8"), ("int8", "uint8"), ("int16x8", "int16")]
)
def test_integer_io_needs_no_kernel(cnn, target, scheme, io):
    program = cnn(target, scheme, io)
    assert (program.report.delegate_calls, dict(program.report.kernel_calls)) == (1, {})
    assert program.report.inputs[0].type.dtype == getattr(torch, io)
    assert_right(program)


def test_default_is_the_least_sram_near_the_fewest_cycles(cnn):
    cycles, sram = figures(cnn())
    fewest_cycles, its_sram = figures(cnn(options={"sram_budget": 1 << 24}))
    assert cycles <= 1.01 * fewest_cycles
    assert figures(cnn(optimize="size"))[1] <= sram < its_sram


def test_an_sram_budget_is_kept_or_the_error_gives_the_minimum(cnn):
    with pytest.raises(ld.UnsupportedError, match="`sram_budget` allows 100 bytes") as refusal:
        cnn(options={"sram_budget": 100})
    least = int(re.search(r"runs in is (\d+)", str(refusal.value))[1])
    program = cnn(options={"sram_budget": least})
    assert figures(program)[1] == least == figures(cnn(optimize="size"))[1]
    assert_right(program)


@pytest.mark.parametrize(
    ("npu", "options"),
    [
        (U55, {"system_config": "Ethos_U55_Deep_Embedded"}),
        (U55, {"memory_mode": "Sram_Only"}),
        (U85, {"memory_mode": "Dedicated_Sram_384KB"}),
        ("ethos-u65-256", {"system_config": "Ethos_U65_Embedded", "memory_mode": "Shared_Sram"}),
    ],
)
def test_other_systems(cnn, npu, options):
    program = cnn(npu, options=options)
    assert options.items() <= program.report.settings.items()
    assert figures(program) != figures(cnn(npu))
    assert_right(program)


def test_own_vela_ini(cnn, tmp_path):
    (tmp_path / "board.ini").write_text(
        "[System_Config.Board]\ninherit=System_Config.Ethos_U55_High_End_Embedded\n"
        "OffChipFlash_clock_scale=0.001\n"
    )
    slow_flash = cnn(options={"vela_ini": tmp_path / "board.ini", "system_config": "Board"})
    assert figures(slow_flash)[0] > 2 * figures(cnn())[0]


def test_report_gives_cycles_by_layer(cnn):
    report = cnn().report
    estimate = report.to_dict()["estimate"]
    convolutions = {each["module"] for each in estimate["layers"] if each["op"] == "conv2d"}
    assert convolutions == {"0", "2", "4"}
    assert sum(each["cycles"] for each in estimate["layers"]) == pytest.approx(
        estimate["cycles"], rel=0.05
    )
    assert estimate["flash_bytes"] > 32 * 48 * 9 / 2
    assert "not a measurement" in str(report)


def test_same_model_same_bytes(cnn, tmp_path):
    for name in ("first", "second"):
        cnn().save(tmp_path / name)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("history", torch.ones(1, 4, 2))

    def forward(self, chunk):
        window = torch.cat([self.history, chunk], 2)
        self.history.copy_(window[..., -2:])
        return self.conv(window)


def test_state_carries_over_and_resets(check, target):
    model, calls = Stream(), [(randn(1, 4, 5),) for _ in range(4)]
    program = check(model, *calls[0], target=target, then=calls[1:], quantize="int8")
    program.reset()
    testing.assert_close(program.run(*calls[2]), model(*calls[2]), 0.04)


def test_a_lookup_falls_back_only_on_u55(check):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8))
    tokens = torch.tensor([1, 9, 4])
    check(model, tokens, target=U85, quantize="int8")
    report = check(model, tokens, target=U55, quantize="int8", fallbacks={"embedding"}).report
    assert "has no `embedding`" in " ".join(report.fallbacks[0].reasons)


def test_a_float_layer_runs_on_the_cpu_between_two_delegates(check, target):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), randn(3, 8)
    quantize = ld.Quantize("int8", [(x,)], precision={"1": "float"})
    report = check(model, x, target=target, quantize=quantize, fallbacks={"tanh"}).report
    assert report.delegate_calls == 2


def test_the_error_for_a_float_model_says_how_to_quantize(target):
    with pytest.raises(ld.UnsupportedError, match=r"only with integers(?s:.*)ld.Quantize"):
        ld.compile(nn.Linear(4, 4).eval(), (randn(1, 4),), target)


def test_a_dynamic_shape_is_refused(target):
    x, rows = randn(3, 4), ({0: torch.export.Dim("rows", max=8)},)
    quantize = ld.Quantize("int8", [(x,)])
    with pytest.raises(ld.UnsupportedError, match="static"):
        ld.compile(nn.Linear(4, 4).eval(), (x,), target, quantize=quantize, dynamic_shapes=rows)
