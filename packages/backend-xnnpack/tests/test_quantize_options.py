"""The options of `Quantize`, the verification of quantized models, and degenerate weights."""

import copy
import json
import sys

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import assert_close
from lowerdeck.testing.random_models import random_model


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Hardswish())
        self.head = nn.Linear(4 * 4 * 4, 16)

    def forward(self, x):
        return self.head(self.body(x).flatten(1))


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    batches = [(randn(4, 2, 8, 8),) for _ in range(3)]
    exported = torch.export.export(Net().eval().requires_grad_(False), batches[0])

    def compile(scheme="int8", **options):
        quantize = ld.Quantize(scheme, batches, **options)
        return ld.compile(exported, target="xnnpack", quantize=quantize, strict=True)

    return compile


@pytest.mark.parametrize(
    ("precision", "expected"),
    [
        ({}, {"int8": 3}),
        ({"head": "float"}, {"int8": 2, "float": 1}),
        ({"conv2d": "fp16"}, {"int8": 1, "fp16": 2}),
        ({"body": "float", "body.2": "int8"}, {"int8": 2, "float": 1}),
        ({"body.*": "float", "linear": "dynamic-int4"}, {"float": 2, "dynamic-int4": 1}),
    ],
)
def test_precision_by_path_and_operator(net, precision, expected):
    program = net(precision=precision)
    layers = {
        name: count
        for name, counts in program.report.quantization.operators.items()
        if (count := counts.get("conv", 0) + counts.get("linear", 0))
    }
    assert layers == expected
    assert program.verify().outputs[0].snr_db > (18 if "dynamic-int4" in expected else 30)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": {"haed": "float"}}, "names `haed`.*nearest names are: head"),
        ({"precision": {"head": "int16x8"}}, "no scheme `int16x8`. Its schemes are: int8"),
        ({"scheme": "uint8"}, "no scheme `uint8`"),
        ({"io": "int16"}, "no int16 tensors"),
        ({"scheme": "fp16", "io": "int8"}, "need fixed scales"),
        ({"ranges": "entropy"}, "one of mse, minmax, percentile"),
    ],
)
def test_refused_options(net, options, message):
    with pytest.raises(ld.LowerdeckError, match=message):
        net(**options)


@pytest.mark.parametrize("io", ["int8", "uint8"])
def test_integer_io(net, io):
    program, x = net(io=io), randn(4, 2, 8, 8)
    report = program.report.to_dict()
    for port in (*report["inputs"], *report["outputs"]):
        assert port["dtype"] == io
        assert f"scale {port['scale']:.6g}, zero point {port['zero_point']}" in str(program.report)
    assert program.report.quantization.conversions == (0 if io == "int8" else 2)
    assert_close(program.run(x), net().run(x), tolerance=1e-6)


def test_a_cnn_converts_only_its_io_and_always_gives_the_same_bytes(net, tmp_path):
    for name in "ab":
        (program := net()).save(tmp_path / name)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert (program.report.quantization.conversions, program.report.delegate_calls) == (2, 1)


def test_noise_by_layer_finds_the_culprit_and_its_line():
    class Spiky(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.spiky, self.last = (nn.Linear(32, 32) for _ in range(3))
            # One huge weight in each row, on an input that is always zero.
            self.first.bias.data[0], self.spiky.weight.data[:, 0] = -100, 15

        def forward(self, x):
            # Unlike a ReLU, this lets no scale move out of the weights.
            x = self.first(x).clamp(0, 6)
            x = self.spiky(x)
            return self.last(x)

    x = randn(16, 32)
    quantize = ld.Quantize("int8", [(x,)], precision={"*": "int8"}, check=False)
    program = ld.compile(Spiky(), (x,), "xnnpack", quantize=quantize)
    result = program.verify(per_layer=True)
    worst, *others = result.layers
    assert (worst.module, worst.code) == ("spiky", "x = self.spiky(x)")
    assert worst.source in str(result)
    assert len(others) == 2
    assert all(layer.snr_db > worst.snr_db + 15 for layer in others)
    last = next(layer for layer in others if layer.module == "last")
    assert last.cumulative_snr_db == pytest.approx(result.outputs[0].snr_db, abs=0.1)
    assert json.loads(json.dumps(result.to_dict()))["layers"][0]["module"] == "spiky"
    assert not program.verify().layers
    assert not program.verify(x * 100).ok


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8", "dynamic-int4"])
@pytest.mark.parametrize("flaw", ["dead channel", "zero weights", "huge bias", "dead layer"])
def test_flawed_layers_do_not_ruin_a_range(check, scheme, flaw):
    model = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 8)).requires_grad_(False)
    weight, bias = model[0].weight, model[0].bias
    if flaw == "dead channel":
        weight[:2], bias[1] = 1e-20, 0.9
    elif flaw == "zero weights":
        weight.zero_()
    elif flaw == "huge bias":
        bias[3] = -1e15
    else:
        bias.fill_(-100)
    program = check(model, randn(16, 32), quantize=scheme)
    assert program.report.quantization.operators[scheme]["linear"] == 2


def test_a_bias_far_above_its_weights_does_not_overflow(check):
    layer = nn.Linear(8, 8).requires_grad_(False)
    layer.weight.mul_(1e-6), layer.bias.mul_(1e4)
    check(layer, randn(4, 8), quantize="int8")


def test_masks_and_integers_pass_untouched(check):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.score, self.mix = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x, mask, count):
            return self.mix((self.score(x) + mask).softmax(-1)), count + 100_000, count > 1

    mask = torch.full((8, 8), -torch.inf).triu(1)
    check(Masked(), randn(8, 8), mask, torch.arange(4), quantize="int8", fallbacks=None)


def test_calibration_carries_state_and_changes_nothing():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(16, 16, bias=False)
            self.register_buffer("total", torch.zeros(8, 16))

        def forward(self, x):
            return self.layer(self.total.add_(x))

    model, x = Accumulator(), randn(8, 16)
    before = copy.deepcopy(model.state_dict())
    program = ld.compile(model, (x,), "xnnpack", quantize=ld.Quantize("int8", [(x,)] * 6))
    # The last call's sum is six times the first's, and would be clipped were state not carried.
    results = [program.run(x) for _ in range(6)]
    assert_close(results[-1], model.layer(6 * x).detach(), tolerance=0.03)
    assert_close(model.state_dict(), before, tolerance=0)


GOOD = (torch.ones(2, 4),)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        (None, "needs typical inputs"),
        ([], "is empty"),
        (iter(()), "is empty"),
        (torch.ones(6, 4), "list of batches"),
        (
            [GOOD, (torch.ones(2, 5),)],
            r"batch 2 .* must be float32\[2, 4\], but got float32\[2, 5\]",
        ),
        ([(torch.ones(2, 4), torch.ones(2))], "takes 1 inputs"),
        ([GOOD, GOOD, (torch.full((2, 4), torch.nan),)], "batch 3 .*`input` has NaN"),
        ([(torch.full((2, 4), torch.inf),)], "has infinity"),
    ],
)
def test_bad_calibration_data(calibration, message):
    with pytest.raises(ld.LowerdeckError, match=message):
        ld.compile(nn.Linear(4, 4), GOOD, "xnnpack", quantize=ld.Quantize("int8", calibration))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_calibration_shows_its_progress_only_on_a_terminal(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    ld.compile(nn.Linear(4, 4), GOOD, "xnnpack", quantize=ld.Quantize("int8", [GOOD] * 3))
    shown = capsys.readouterr().err
    assert ("Calibrating" in shown and "0/3" in shown) if is_terminal else not shown


def test_only_float32_models_are_quantized():
    with pytest.raises(ld.UnsupportedError, match=r"model\.float\(\)"):
        ld.compile(
            nn.Linear(4, 4).double(), (GOOD[0].double(),), "xnnpack", quantize=ld.Quantize("fp16")
        )


@pytest.mark.parametrize("seed", range(8))
def test_random_models(seed):
    model, inputs = random_model(seed)
    quantize = ld.Quantize("int8", [inputs] * 3, io=["float", "int8"][seed % 2])
    result = ld.compile(model, inputs, "xnnpack", quantize=quantize).verify(per_layer=True)
    assert result.ok, str(result)


def test_state_that_is_an_integer_output_starts_right():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", randn(64))

        def forward(self, x):
            previous = self.last.clone()
            self.last.copy_(x + x)
            return previous

    x = randn(64)
    quantize = ld.Quantize("int8", [(x,)] * 2, io="int8")
    (output,) = ld.compile(Delay(), (x,), "xnnpack", quantize=quantize).verify().outputs
    assert output.error < 0.04
