"""The formats `pte`, `tflite` and `c` give the same bits, and each says what it was built for."""

import pytest
import torch
from torch import nn, rand, randint, randn
from torch.utils import _pytree as pytree

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck.cli import files
from lowerdeck_ethosu.npus import NPUS
from models import control_flow

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
FORMATS = ("pte", "tflite", "c")


@pytest.fixture(autouse=True)
def _warnings_are_errors(monkeypatch):
    monkeypatch.setenv("CC", "cc -Wall -Wextra -Werror")


def cnn():
    layers = nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.Flatten(), nn.Linear(72, 5)
    return nn.Sequential(*layers), lambda: (rand(1, 3, 9, 9),)


class Stream(nn.Module):
    """Has a state that does not start at zero, one that is also returned, and an int64 one."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3)
        self.register_buffer("history", torch.ones(1, 4, 2))
        self.register_buffer("level", torch.zeros(1, 4, 5))
        self.register_buffer("calls", torch.tensor([-2]))

    def forward(self, chunk):
        window = torch.cat([self.history, chunk], 2)
        self.history.copy_(window[..., -2:])
        self.level.copy_(0.5 * self.level + self.conv(window))
        return self.level.clone(), self.calls.add_(1).clone()


class Lookups(nn.Module):
    """On U55 the lookups split this model into regions, and `hidden` outlives the second."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.table = nn.Embedding(8, 8)

    def forward(self, x, token):
        hidden = self.first(x + self.table(token))
        chosen = x.argmax(-1)
        return self.second(hidden + self.table(chosen)), hidden, chosen


def updates_its_input(x, total):
    total.add_(x.relu())
    return x * 2


MODELS = {
    "cnn": cnn,
    "stream": lambda: (Stream(), lambda: (randn(1, 4, 5),)),
    "lookups": lambda: (Lookups(), lambda: (torch.eye(8)[randint(8, (3,))], randint(8, (3,)))),
    "lstm": lambda: (nn.LSTM(4, 6), lambda: (randn(3, 1, 4),)),
    "labels": lambda: (lambda x: (x.argmax(1), x > 0), lambda: (randn(2, 40),)),
    "updated input": lambda: (updates_its_input, lambda: (randn(2, 6), randn(2, 6))),
}


def compiled(model, calls, target, format, scheme="int8", **quantizing):
    quantize = ld.Quantize(scheme, [[x.clone() for x in call] for call in calls], **quantizing)
    inputs = tuple(x.clone() for x in calls[0])
    module = testing.as_module(model)
    return ld.compile(module, inputs, target, quantize=quantize, options={"format": format})


def results(program, calls):
    """Return each call's outputs and inputs, and then those of the first call after a reset."""
    found = []
    for position, call in enumerate([*calls, calls[0]]):
        if position == len(calls):
            program.reset()
        inputs = [x.clone() for x in call]
        found.append([*pytree.tree_leaves(program.run(*inputs)), *inputs])
    return found


def in_every_format(model, calls, target, scheme="int8", **quantizing):
    """Assert that all formats give the same bits, also after a reset. Return the `.pte`."""
    programs = [compiled(model, calls, target, each, scheme, **quantizing) for each in FORMATS]
    expected, *others = (results(program, calls) for program in programs)
    testing.assert_close(expected[-1], expected[0], 0)
    for actual in others:
        testing.assert_close(actual, expected, 0)
    return programs[0]


def assert_same_bits(name, target, scheme="int8", **quantizing):
    model, make_inputs = MODELS[name]()
    program = in_every_format(
        model, [make_inputs() for _ in range(4)], target, scheme, **quantizing
    )
    assert program.verify().ok
    return program


def long_except(quick, others):
    """Return the parameters of a test, of which all but one are marked as long."""
    return [quick, *(pytest.param(x, marks=pytest.mark.long) for x in others if x != quick)]


@pytest.mark.parametrize(
    ("name", "target", "scheme", "io"),
    [
        ("cnn", U55, "int8", None),
        ("cnn", U85, "int8", "uint8"),
        ("stream", U55, "int8", "int8"),
        ("stream", U65, "int16x8", None),
        pytest.param("lstm", U55, "int16x8", "int16", marks=pytest.mark.long),
        ("labels", U55, "int8", "int8"),
        ("updated input", U85, "int8", None),
    ],
)
def test_same_bits(name, target, scheme, io):
    assert_same_bits(name, target, scheme, io=io)


def test_same_bits_over_several_regions():
    assert assert_same_bits("lookups", U55).report.delegate_calls > 1


@pytest.mark.parametrize("name", long_except("state_written_in_a_loop", control_flow.MODELS))
def test_same_bits_in_branches_and_loops(name):
    example = control_flow.MODELS[name]()
    calls = example.calls[:1] if example.dynamic_shapes else example.calls
    with torch.no_grad():
        if name == "branches_of_different_shapes":
            with pytest.raises(ld.UnsupportedError, match="a tensor's values decide one"):
                in_every_format(example.model, calls, U55, check=False)
        else:
            in_every_format(example.model, calls, U55, check=False)


@pytest.mark.parametrize("seed", long_except(4, range(24)))
def test_same_bits_on_random_models(seed):
    model, inputs = testing.random_model(seed, 10, family=("views", "views", "layers")[seed % 3])
    in_every_format(model, [inputs] * 2, (U85, U65, U55, U55)[seed % 4], check=False)


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("npu", NPUS)
def test_same_bits_on_every_npu(npu, name):
    assert_same_bits(name, npu)


def test_floats_between_two_steps_are_quantized_alike():
    """The runtimes' own kernels round these differently from each other."""
    calls = [(torch.linspace(-3, 3, 765),)]
    programs = [compiled(torch.neg, calls, U55, each) for each in FORMATS]
    scale = compiled(torch.neg, calls, U55, "c", io="int8").report.inputs[0].type.quant.scale
    ties = (torch.arange(-127, 128) + 0.5) * scale
    x = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1)])
    expected, *others = (program.run(x) for program in programs)
    assert all(torch.equal(actual, expected) for actual in others)


@pytest.mark.parametrize("format", FORMATS)
def test_a_float_layer_runs_on_the_cpu_and_raises_the_estimate(format):
    model, make_inputs = cnn()
    calls = [make_inputs() for _ in range(4)]
    whole = compiled(model, calls, U55, format, io="int8").report.to_dict()["estimate"]
    program = compiled(model, calls, U55, format, io="int8", precision={"2": "float"})
    testing.assert_close(program.run(*calls[0]), model(*calls[0]), 0.04)
    (fallback,) = program.report.fallbacks
    assert (fallback.module, program.report.delegate_calls) == ("2", 2)
    assert any("conv" in kernel.lower() for kernel in fallback.kernels)

    split = program.report.to_dict()["estimate"]
    assert whole["cpu_cycles"] == 0 < split["npu_cycles"] < whole["cycles"]
    assert split["cycles"] == split["npu_cycles"] + split["cpu_cycles"] > 3 * whole["cycles"]
    assert program.profile().layers[0].module == "2"
    assert "Cortex-M55" in split["basis"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_saved_file_gives_its_npu_memory_mode_and_scales(format, tmp_path):
    calls = [(randn(1, 4, 5),) for _ in range(4)]
    program = compiled(Stream(), calls, U65, format, io="int8")
    program.save(tmp_path / "saved")
    facts, report = files.to_dict(files.describe(tmp_path / "saved")), program.report.to_dict()
    assert (facts["npu"], facts["memory_mode"]) == (U65, "Dedicated_Sram_384KB")
    assert facts["driver_regions"]["NPU_REGIONCFG_1"] == 2
    assert (facts["inputs"], facts["outputs"]) == (report["inputs"], report["outputs"])
    assert set(facts["scales"]) == {"chunk", "output_0", "history", "level"}

    stored = {port.name: port.type for port in program.report.state}
    assert (stored["history"].dtype, stored["history"].max_bytes) == (torch.int8, 8)


@pytest.mark.parametrize("format", FORMATS)
def test_a_file_with_float_inputs_gives_the_scales_that_it_converts_with(format, tmp_path):
    model, make_inputs = cnn()
    compiled(model, [make_inputs()], U55, format).save(tmp_path / "saved")
    scales = files.describe(tmp_path / "saved").details["scales"]
    assert set(scales) == {"input", "output_0"}
    assert "zero point -128" in scales["input"]


@pytest.mark.parametrize("format", ["tflite", "c"])
def test_an_index_out_of_range_fails_the_call(format, target):
    model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 8))
    program = compiled(model, [(torch.tensor([1, 9]),)], target, format)
    with pytest.raises(ld.LowerdeckError):
        program.run(torch.tensor([1, 1 << 20]))


@pytest.mark.parametrize("format", ["tflite", "c"])
def test_an_operator_without_a_kernel_is_refused_by_its_line(format):
    class Precise(nn.Module):
        def forward(self, x):
            return (x.double().exp() + 1).float()

    with pytest.raises(ld.UnsupportedError, match=r"test_formats\.py:\d+(?s:.*)float64"):
        compiled(Precise(), [(randn(4),)], U55, format)
