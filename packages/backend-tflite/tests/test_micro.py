"""What firmware needs of a `tflite-micro` file: its arena, its operators, and int32 for int64."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from tflite_micro.python.tflite_micro import runtime
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import tflite
from lowerdeck.ir import ops
from lowerdeck.testing import as_module, assert_close, check

TARGET = "tflite-micro"
MOST_SPARE_BYTES = 256


def classifier():
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, groups=8), nn.Hardswish()
    head = nn.AvgPool2d(2), nn.Flatten(), nn.Linear(72, 5), nn.Softmax(-1)
    return nn.Sequential(*layers, *head).eval(), randn(1, 3, 16, 16)


def upsampler():
    layers = (
        nn.ConvTranspose2d(4, 6, 4, 2, 1),
        nn.Tanh(),
        nn.Upsample(scale_factor=2, mode="bilinear"),
    )
    return nn.Sequential(*layers).eval(), randn(1, 4, 5, 5)


def encoder():
    return nn.TransformerEncoderLayer(16, 2, 32, activation="gelu").eval(), randn(12, 1, 16)


def recurrent():
    return nn.GRU(8, 16).eval(), randn(6, 1, 8)


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(40, 40).requires_grad_(False)
        self.register_buffer("level", randn(40))

    def forward(self, x):
        return self.level.copy_(self.layer(x) + self.level * 0.5) * 2


class Decision(nn.Linear):
    def forward(self, x):
        scores = super().forward(x)
        return scores.argmax(1), scores.exp().argmin(1)


def decision():
    return Decision(8, 5).eval(), randn(1, 8)


def stateful():
    return Smoother().eval(), randn(40)


def assert_arena_is_sufficient_and_tight(program, path):
    size = program.report.memory.arena_bytes
    runtime.Interpreter.from_file(str(path), arena_size=size)
    with pytest.raises(RuntimeError, match="failed to allocate"):
        runtime.Interpreter.from_file(str(path), arena_size=size - MOST_SPARE_BYTES)


@pytest.mark.parametrize("scheme", [None, "int8", "int16x8"])
@pytest.mark.parametrize("build", [classifier, upsampler, encoder, recurrent, stateful])
def test_the_reported_arena_is_what_the_interpreter_needs(saved, build, scheme):
    model, x = build()
    others, options = [(torch.randn_like(x),)], {"loop_steps": scheme != "int8"}
    program = check(model, x, then=others, target=TARGET, quantize=scheme, options=options)
    assert_arena_is_sufficient_and_tight(program, saved(program))


@settings(max_examples=8, derandomize=True, deadline=None)
@given(widths=st.lists(st.integers(1, 300), min_size=3, max_size=8))
def test_the_arena_of_tensors_with_any_lifetimes(tmp_path_factory, widths):
    def model(x):
        parts = [x[:width].sin() for width in widths]
        return torch.cat(parts[::2]).cos(), torch.cat(parts[1::2]).sum(), parts[0]

    program, path = check(model, randn(300), target=TARGET), tmp_path_factory.mktemp("arena") / "m"
    program.save(path)
    assert_arena_is_sufficient_and_tight(program, path)


def test_the_report_gives_the_lines_that_load_the_file():
    model, x = classifier()
    report = check(model, x, target=TARGET, quantize=ld.Quantize("int8", [(x,)], io="int8")).report
    operators = "Conv2D DepthwiseConv2D FullyConnected HardSwish Pad Reshape Softmax Transpose"
    assert list(report.setup_code) == [
        "static tflite::MicroMutableOpResolver<8> resolver;",
        *(f"resolver.Add{name}();" for name in operators.split()),
        f"alignas(16) static uint8_t arena[{report.memory.arena_bytes}];",
    ]
    assert "resolver.AddConv2D();" in str(report)
    assert report.to_dict()["setup_code"] == list(report.setup_code)


def run_vela(path):
    command = [sys.executable, "-m", "ethosu.vela", path, "--output-dir", path.parent]
    subprocess.run([*command, "--accelerator-config", "ethos-u55-128"], check=True)
    return tflite.read_model(path.with_name("model_vela.tflite").read_bytes())


@pytest.mark.parametrize(("scheme", "io"), [("int8", "int8"), ("int16x8", "int16")])
def test_vela_puts_a_whole_integer_cnn_on_its_npu(saved, scheme, io):
    model, x = classifier()
    model[3] = nn.ReLU6()
    program = check(model, x, target=TARGET, quantize=ld.Quantize(scheme, [(x,)], io=io))
    compiled = run_vela(saved(program))
    assert (compiled.custom_calls(), compiled.builtin_calls()) == ({"ethos-u": 1}, {})


@pytest.mark.parametrize("io", ["float", "int8"])
@pytest.mark.parametrize("build", [upsampler, encoder, recurrent, decision, stateful])
def test_vela_compiles_other_kinds_of_models(saved, build, io):
    model, x = build()
    program = ld.compile(model, (x,), TARGET, quantize=ld.Quantize("int8", [(x,)], io=io))
    assert "ethos-u" in run_vela(saved(program)).custom_calls()


@pytest.mark.parametrize("length", [10, 600])
@pytest.mark.parametrize(("scheme", "io"), [("int8", "int8"), ("int16x8", "int16")])
def test_small_results_are_finer_than_their_kernels_fixed_scale(scheme, io, length):
    def model(x):
        return x.softmax(-1), (x / 20).tanh(), (x - 5).sigmoid()

    x = torch.rand(4, length)
    program = check(model, x, target=TARGET, quantize=ld.Quantize(scheme, [(x,)], io=io))
    assert "DEQUANTIZE" not in program.report.kernel_calls


def test_a_table_of_16_bits_is_looked_up_in_integers():
    tokens = torch.randint(50, (2, 9))
    quantize = ld.Quantize("int16x8", [(tokens,)], io="int16")
    check(nn.Embedding(50, 6), tokens, target=TARGET, quantize=quantize, tolerance=1e-4)


def test_int64_is_computed_exactly_in_int32():
    def model(x, y):
        moved = x.T, x[:, torch.tensor([2, 0])], torch.where(x < y, x, y)
        return *moved, x // y, x % y, x.abs(), (x // 8).sum(1), x.amax(0), x.argmin(1), x.byte()

    x = torch.tensor([[2**31 - 2000, -(2**31) + 2000, 2**24 + 1], [-7, 65536, -65537]])
    program = check(model, x, torch.tensor([3, -5, 65537]), target=TARGET)
    assert program.report.file_io[0].conversion == "int64 in the model"


def test_int64_beyond_int32_fails_the_call():
    program = check(lambda x, y: x * x // y, torch.tensor([9]), torch.tensor([2]), target=TARGET)
    with pytest.raises(ops.CheckFailedError, match="beyond the range of int32"):
        program.run(torch.tensor([50_000]), torch.tensor([1000]))
    with pytest.raises(ops.CheckFailedError, match="divided by zero"):
        program.run(torch.tensor([5]), torch.tensor([0]))
    with pytest.raises(ld.LowerdeckError, match="the file takes it as int32"):
        program.run(torch.tensor([2**40]), torch.tensor([1]))
    assert_close(program.run(torch.tensor([46_000]), torch.tensor([1])), torch.tensor([46_000**2]))


def test_an_image_of_bytes():
    image = torch.randint(256, (1, 6, 6, 3), dtype=torch.uint8)
    check(lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2) / 255, 2), image, target=TARGET)


@pytest.mark.parametrize(
    ("model", "x", "settings", "reason"),
    [
        (lambda x: x + 2**40, torch.arange(3), {}, "constants fit in int32"),
        (torch.sin, randn(3).half(), {}, "float16"),
        (
            torch.sin,
            randn(3),
            {"dynamic_shapes": (({0: torch.export.Dim("n", max=9)},),)},
            "static",
        ),
    ],
)
def test_refusals(model, x, settings, reason):
    with pytest.raises(ld.UnsupportedError, match=reason):
        ld.compile(as_module(model), (x,), TARGET, **settings)
