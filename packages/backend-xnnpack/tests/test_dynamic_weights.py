"""The dynamic schemes round weights well, with calibration and without, and store each once."""

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.ir import Quantization
from lowerdeck.quantize import weights
from lowerdeck.quantize.dynamic import rounding
from lowerdeck.verification import relative_error


def compiled(model, x, scheme, batches=None, **options):
    quantize = ld.Quantize(scheme, batches, **options)
    return ld.compile(model.eval().requires_grad_(False), (x,), "xnnpack", quantize=quantize)


def error(program, model, x):
    return relative_error(program.run(x), model(x))


def linear_layers(program):
    operators = program.report.quantization.operators
    return {name: counts["linear"] for name, counts in operators.items() if "linear" in counts}


def correlated(columns):
    """Return a function that draws batches whose columns mostly mix 8 sources."""
    mixing = randn(8, columns)
    return lambda: randn(128, 8) @ mixing + 0.2 * randn(128, columns)


@pytest.mark.parametrize("search", [False, True])
def test_four_bit_scales_use_the_extra_level_below_zero(search):
    levels = torch.arange(-8.0, 8.0).repeat(2)
    blocks = torch.stack([levels, levels.clamp(min=-7), levels.clamp(max=3)]) / 4
    format = Quantization(torch.int8, axis=0, block=32, bits=4)
    assert weights.weight_scales(blocks, format, search).tolist() == [0.25] * 3


def test_four_bit_scales_do_not_shrink_the_largest_weights():
    layer, x = nn.Linear(256, 256, bias=False), torch.eye(256)
    nn.init.normal_(layer.weight)
    rounded = compiled(layer, x, "dynamic-int4").run(x).T.reshape(-1, 32)
    exact = layer.weight.reshape(-1, 32)
    peaks = exact.abs().argmax(1, keepdim=True)
    assert (rounded.gather(1, peaks) / exact.gather(1, peaks)).mean() > 0.985


def test_error_feedback_halves_the_error_on_unseen_data():
    model, draw = nn.Linear(64, 48), correlated(64)
    plain = compiled(model, draw(), "dynamic-int4")
    calibrated = compiled(model, draw(), "dynamic-int4", ((draw(),) for _ in range(4)))
    assert error(calibrated, model, x := draw()) < 0.5 * error(plain, model, x)
    assert calibrated.report.memory.constant_bytes == plain.report.memory.constant_bytes


@pytest.mark.parametrize(
    "batch", [torch.zeros(64, 64), torch.ones(64, 64), torch.eye(64)[:1].expand(64, 64)]
)
def test_poor_calibration_does_little_harm(batch):
    model, x = nn.Linear(64, 48), randn(64, 64)
    plain = error(compiled(model, x, "dynamic-int4"), model, x)
    assert error(compiled(model, x, "dynamic-int4", [(batch,)]), model, x) < 1.5 * plain


@pytest.mark.parametrize(
    ("batches", "message"), [([], "is empty"), ([(randn(2, 5),)], "batch 1 cannot be used")]
)
def test_unusable_calibration_is_refused(batches, message):
    with pytest.raises(ld.LowerdeckError, match=message):
        compiled(nn.Linear(32, 4), randn(2, 32), "dynamic-int8", batches)


class LoudChannels(nn.Module):
    """Two layers that read a norm with two loud channels, which may be an output too."""

    def __init__(self, returns_norm):
        super().__init__()
        self.norm, self.returns_norm = nn.RMSNorm(64), returns_norm
        self.left, self.right = nn.Linear(64, 32), nn.Linear(64, 32)
        self.norm.weight.data[:2] = 100
        for layer in (self.left, self.right):
            layer.weight.data[:, :2] /= 100

    def forward(self, x):
        x = self.norm(x)
        return self.left(x) + self.right(x), x if self.returns_norm else x.shape[0]


@pytest.mark.parametrize("returns_norm", [False, True])
def test_loud_channels_are_smoothed(returns_norm):
    model, x = LoudChannels(returns_norm), randn(128, 64)
    plain = compiled(model, x, "dynamic-int8")
    smoothed = compiled(model, x, "dynamic-int8", [(randn(128, 64),)])
    (result, norm), (expected, expected_norm) = smoothed.run(x), model(x)
    assert relative_error(result, expected) < 0.02 < 0.1 < relative_error(plain.run(x)[0], expected)
    assert relative_error(norm, expected_norm) < 1e-5
    before, after = (each.report.quantization.operators["float"] for each in (plain, smoothed))
    assert after["mul"] - before["mul"] == returns_norm


def test_an_even_input_is_not_smoothed():
    program = compiled(nn.Linear(64, 64), randn(64, 64), "dynamic-int8", [(randn(64, 64),)])
    assert "float" not in program.report.quantization.operators


class Branches(nn.Module):
    """A sum of 40 like layers, one of which may have 8 bits. One counts far more than the rest."""

    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.layers, self.finish = nn.ModuleList(nn.Linear(64, 16) for _ in range(40)), finish

    def forward(self, x):
        parts = [layer(x).tanh() for layer in self.layers]
        return self.finish(sum(parts) + 50 * parts[13])


def test_the_layer_that_matters_most_gets_eight_bits():
    model, x = Branches(), randn(64, 64)
    program = compiled(model, x, "dynamic-int4", [(randn(64, 64),)])
    assert linear_layers(program) == {"dynamic-int4": 39, "dynamic-int8": 1}
    assert error(program, model, x) < 0.02


def test_a_model_without_gradients_is_calibrated_too():
    model, x = Branches(lambda y: y.detach().argmax(-1)), randn(64, 64)
    program = compiled(model, x, "dynamic-int4", [(randn(64, 64),)])
    assert linear_layers(program) == {"dynamic-int4": 39, "dynamic-int8": 1}
    assert (program.run(x) == model(x)).float().mean() > 0.7


def test_without_calibration_a_small_layer_gets_eight_bits_unless_it_is_named():
    model, x = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 2)), randn(4, 64)
    program = compiled(model, x, "dynamic-int4")
    assert linear_layers(program) == {"dynamic-int4": 1, "dynamic-int8": 1}
    named = compiled(model, x, "dynamic-int4", precision={"linear": "dynamic-int4"})
    assert linear_layers(named) == {"dynamic-int4": 2}


def test_several_runs_over_the_batches_round_as_one_does(monkeypatch):
    model, draw = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), correlated(64)
    x, batches = draw(), [(draw(),), (draw(),)]
    at_once = compiled(model, x, "dynamic-int4", batches).run(x)
    monkeypatch.setattr(rounding, "_MOST_MOMENT_BYTES", 1)
    assert torch.equal(compiled(model, x, "dynamic-int4", iter(batches)).run(x), at_once)


class Tied(nn.Module):
    """A table, a layer, and a head that shares the table and reads a loud channel."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(512, 128), nn.Linear(128, 128)
        self.register_buffer("gain", torch.tensor([30.0] + [1.0] * 127))
        self.table.weight.data[:, 0] /= 30

    def forward(self, tokens):
        rows = self.table(tokens)
        return ((self.mix(rows) * 2).tanh() * self.gain) @ self.table.weight.T, rows

    def step(self, tokens):
        return self(tokens)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_methods_share_one_rounding_of_each_weight(is_calibrated):
    model, tokens = Tied().eval().requires_grad_(False), torch.randint(512, (256,))
    quantize = ld.Quantize("dynamic-int4", {"forward": [(tokens,)]} if is_calibrated else None)
    methods = {"forward": model.forward, "step": model.step}
    inputs = {"forward": (tokens,), "step": (tokens[:1],)}
    program = ld.compile(methods, inputs, "xnnpack", quantize=quantize)
    assert program.report.memory.constant_bytes < 1.12 * (512 * 128 + 128 * 128 * 4.5 / 8)
    (scores, rows), (expected, expected_rows) = program.run(tokens), model(tokens)
    assert relative_error(scores, expected) < 0.12
    assert relative_error(rows, expected_rows) < 0.02
    assert relative_error(program.methods["step"].run(tokens[:1])[0], scores[:1]) < 1e-3


def test_a_large_table_is_quantized():
    model, tokens = nn.Embedding(1024, 64), torch.tensor([3, 1023])
    program = compiled(model, tokens, "dynamic-int4")
    assert program.report.memory.constant_bytes == 1024 * (64 + 4)
    assert error(program, model, tokens) < 0.01


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8", "dynamic-int4"])
def test_a_linear_layer_that_could_overflow_is_split(scheme):
    model, x = nn.Linear(150_001, 4), torch.rand(2, 150_001) / 4 + 0.75
    model.weight.data.abs_()
    program = compiled(model, x, scheme, [(x,)])
    assert "float" not in linear_layers(program)
    assert error(program, model, x) < 0.02


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8"])
def test_a_convolution_that_could_overflow_stays_float(scheme):
    model, x = nn.Conv2d(16, 2, 100), torch.rand(1, 16, 101, 100) / 4 + 0.75
    model.weight.data.abs_()
    assert error(compiled(model, x, scheme, [(x,)]), model, x) < 1e-3


@pytest.mark.parametrize("scheme", ["dynamic-int8", "dynamic-int4"])
def test_the_mean_of_a_norms_result_goes_into_the_bias(scheme):
    model, x = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 32)), randn(256, 64)
    model[0].bias.data = 10 * randn(64)
    plain, centered = (compiled(model, x, scheme, each) for each in (None, [(randn(256, 64),)]))
    assert error(centered, model, x) < 0.2 * error(plain, model, x)


def test_an_input_whose_scale_is_free_is_not_centered():
    model, x = nn.Linear(64, 32, bias=False), randn(256, 64) / 1000
    assert error(compiled(model, x, "dynamic-int8", [(randn(256, 64) + 9,)]), model, x) < 0.02


class Attention(nn.Module):
    """Attention beside a layer so large that one of its three projections may have 8 bits."""

    def __init__(self):
        super().__init__()
        self.query, self.value, self.key = (nn.Linear(64, 16) for _ in range(3))
        self.large = nn.Linear(64, 640)

    def forward(self, x):
        query, key, value = (each(x)[None] for each in (self.query, self.key, self.value))
        return nn.functional.scaled_dot_product_attention(query, key, value), self.large(x)


def test_without_calibration_attentions_values_get_eight_bits_first():
    model, x = Attention(), randn(1, 8, 64)
    program = compiled(model, x, "dynamic-int4")
    assert linear_layers(program) == {"dynamic-int4": 3, "dynamic-int8": 1}
    noise = {layer.module: layer.snr_db for layer in program.verify(per_layer=True).layers}
    assert noise["value"] > noise["key"] + 10


@pytest.mark.parametrize("scheme", ["dynamic-int8", "dynamic-int4"])
@pytest.mark.parametrize(
    ("width", "window", "side", "is_named", "is_quantized"),
    [
        (16, 1, 24, False, False),
        (16, 1, 24, True, True),
        (16, 1, 8, False, True),
        (64, 1, 24, False, True),
        (8, 3, 24, False, True),
    ],
)
def test_a_narrow_pointwise_layer_on_many_pixels_stays_float(
    scheme, width, window, side, is_named, is_quantized
):
    model, x = nn.Conv2d(width, width, window), randn(1, width, side, side)
    program = compiled(model, x, scheme, precision={"conv": scheme} if is_named else {})
    assert not program.report.kernel_calls
    low, high = (1e-3, 0.02) if is_quantized else (0, 1e-6)
    assert low <= error(program, model, x) < high
