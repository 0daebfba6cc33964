"""Models that call `fake_quantize`, or come from torchao's `quantize_`, keep their numbers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization as ao

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close, check

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class TrainedWithRounding(nn.Module):
    def __init__(self, tensor_parameters=False):
        super().__init__()
        self.conv, self.tensor_parameters = nn.Conv2d(3, 8, 3), tensor_parameters
        # Coarser than any scale that the quantizer would choose, so that a lost one shows.
        self.register_buffer("steps", self.conv.weight.detach().abs().amax((1, 2, 3)) / 11.3)
        self.register_buffer("zeros", torch.zeros(8, dtype=torch.int32))
        self.register_buffer("scale", torch.tensor([0.03]))

    def forward(self, x):
        given = (self.scale.abs(), self.zeros[:1] + 128) if self.tensor_parameters else (0.03, 128)
        x = torch.fake_quantize_per_tensor_affine(x, *given, 0, 255)
        weight = torch.fake_quantize_per_channel_affine(
            self.conv.weight, self.steps, self.zeros, 0, -127, 127
        )
        y = F.conv2d(x, weight, self.conv.bias).relu()
        return torch.fake_quantize_per_tensor_affine(y, 0.01, -128, -128, 127)


def assert_same_steps(actual, expected, scale):
    """Integer kernels differ from PyTorch's simulation only where a sum is close to a tie."""
    steps = (actual - expected.detach()).abs() / scale
    assert steps.max() < 1.01
    assert (steps > 0.5).float().mean() < 0.05


@pytest.mark.parametrize(
    ("target", "tensor_parameters", "is_calibrated"),
    [
        ("xnnpack", False, False),
        ("xnnpack", True, False),
        ("xnnpack", False, True),
        ("tosa", True, False),
        ("hifi4", False, False),
        ("litert", False, False),
        ("tflite-micro", True, False),
        ("ethos-u55-128", False, True),
    ],
)
def test_fake_quantizers_give_the_scales(target, tensor_parameters, is_calibrated):
    model, x = TrainedWithRounding(tensor_parameters).eval(), torch.randn(1, 3, 10, 10)
    quantize = ld.Quantize("int8", [(x,), (torch.randn_like(x),)]) if is_calibrated else None
    program = ld.compile(model, (x,), target, quantize=quantize)
    assert program.report.quantization.operators["int8"]["conv"] == 1
    assert {entry.op for entry in program.report.fallbacks} <= {"quantize", "dequantize"}
    assert_same_steps(program.run(x), model(x), 0.01)


def test_rounding_that_no_type_holds_is_computed_in_float():
    scales, zeros = torch.rand(4) / 10 + 0.05, torch.tensor([0, 3, -2, 1], dtype=torch.int32)

    def model(x, scale):
        return (
            torch.fake_quantize_per_channel_affine(x, scales, zeros, 1, -8, 7),
            torch.fake_quantize_per_channel_affine(x, scales, zeros + 0.3, 1, -8, 7),
            torch.fake_quantize_per_tensor_affine(x, 1e-3, 5, -1024, 1023),
            torch.fake_quantize_per_tensor_affine(x, scale, zeros[:1], -128, 127),
        )

    check(model, torch.randn(3, 4, 5), torch.tensor([0.01]), target="xnnpack", fallbacks=None)


@pytest.mark.parametrize("scheme", [None, "dynamic-int8"])
def test_a_narrow_range_still_saturates(scheme):
    model = as_module(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15).sin())
    x = torch.randn(4, 16)
    program = ld.compile(model, (x,), "xnnpack", quantize=scheme and ld.Quantize(scheme))
    assert_close(program.run(x), model(x))


def trained_with_modules(version):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16)
    model = nn.Sequential(ao.QuantStub(), *layers)
    model.qconfig = ao.get_default_qat_qconfig("x86", version)
    model = ao.prepare_qat(ao.fuse_modules_qat(model, [["1", "2", "3"]]))
    for _ in range(3):
        model(torch.randn(4, 3, 8, 8))
    return model.eval()


@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_fake_quantize_modules(version):
    model, x = trained_with_modules(version).apply(ao.disable_observer), torch.randn(4, 3, 8, 8)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    program = ld.compile(model, (x,), "xnnpack", strict=True)
    assert program.verify().ok
    assert list(model.state_dict()) == list(before)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    assert program.report.quantization.operators["int8"].items() >= {"conv": 1, "linear": 1}.items()
    assert_same_steps(program.run(x), model(x), model[-1].activation_post_process.scale)


def test_learned_scales():
    from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

    quantizer, x = _LearnableFakeQuantize(ao.MovingAverageMinMaxObserver, 0, 255), torch.randn(4, 8)
    quantizer(x / 2)
    quantizer.enable_param_learning().zero_point.data += 0.3
    model = nn.Sequential(quantizer, nn.Softmax(1)).eval()
    program = ld.compile(model, (x,), "xnnpack", strict=True)
    assert_close(program.run(x), model(x).detach())
    assert program.report.quantization.conversions == 2


def test_an_observer_that_is_still_on_is_refused():
    with pytest.raises(ld.LowerdeckError, match=r"still observing.*disable_observer"):
        ld.compile(trained_with_modules(1), (torch.randn(4, 3, 8, 8),), "xnnpack")


def quantized(make_config, model=None, dtype=torch.float32):
    from torchao import quantization as torchao

    model = model or nn.Sequential(nn.Linear(128, 192), nn.SiLU(), nn.Linear(192, 32))
    is_layer = lambda module, _: isinstance(module, nn.Linear | nn.Embedding)  # noqa: E731
    torchao.quantize_(model.to(dtype), make_config(torchao), is_layer)
    return model.eval()


def dynamic_groups(size, dtype=torch.int4):
    return lambda t: t.Int8DynamicActivationIntxWeightConfig(dtype, t.PerGroup(size))


def int4_weights(t):
    return t.IntxWeightOnlyConfig(torch.int4, t.PerGroup(32))


def int8_weights(t):
    return t.Int8WeightOnlyConfig(set_inductor_config=False)


def dynamic_int8(t):
    return t.Int8DynamicActivationInt8WeightConfig(set_inductor_config=False)


@pytest.mark.parametrize(
    ("config", "precision", "tolerance", "bytes_per_weight"),
    [
        (dynamic_groups(32), "dynamic-int4", 0.01, 0.75),
        (dynamic_groups(64), "dynamic-int4", 0.01, 0.75),
        (dynamic_int8, "dynamic-int8", 0.02, 1.2),
        (int8_weights, "int8-weights", 1e-5, 1.25),
    ],
)
def test_torchao_layers_keep_their_integers(config, precision, tolerance, bytes_per_weight):
    model, x = quantized(config), torch.randn(3, 128)
    weight = model[0].weight
    program = ld.compile(model, (x,), "xnnpack", strict=True)
    assert program.report.quantization.operators[precision] == {"linear": 2}
    assert program.report.file_bytes < bytes_per_weight * 192 * 160
    assert_close(program.run(x), model(x).detach(), tolerance)
    assert program.verify().ok
    assert model[0].weight is weight


@pytest.mark.parametrize(
    ("config", "target"),
    [
        (dynamic_groups(16), "xnnpack"),
        (dynamic_groups(32, torch.int8), "xnnpack"),
        (int4_weights, "xnnpack"),
        (dynamic_int8, "tosa"),
    ],
)
def test_torchao_layers_that_the_target_cannot_hold_are_computed_in_float(config, target):
    program = ld.compile(quantized(config), (torch.randn(3, 128),), target)
    assert program.report.quantization is None
    assert program.verify().ok


def test_int8_weights_with_float_data_on_a_phone(on_phone):
    model = quantized(int8_weights, nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.Linear(40, 7)))
    x = torch.randn(5, 24)
    assert_close(ld.compile(model, (x,), "xnnpack").run(x), model(x).detach())


def test_a_dynamic_scheme_keeps_the_integers_of_a_weight_only_model():
    model, x = quantized(int4_weights), torch.randn(3, 128)
    program = ld.compile(model, (x,), "xnnpack", quantize=ld.Quantize("dynamic-int4"))
    assert program.report.file_bytes < 0.75 * 192 * 160
    assert_close(program.run(x), model(x).detach(), 0.015)


def test_activations_that_the_compile_quantizes_are_checked():
    model, batches = quantized(int8_weights), [(torch.randn(3, 128),) for _ in range(8)]
    program = ld.compile(model, batches[0], "xnnpack", quantize=ld.Quantize("int8", batches))
    assert program.report.quantization.check is not None
    assert program.verify().ok


def test_a_bfloat16_model_from_torchao():
    model, x = quantized(dynamic_groups(32), dtype=torch.bfloat16), torch.randn(3, 128).bfloat16()
    program = ld.compile(model, (x,), "xnnpack")
    assert program.report.quantization.operators["dynamic-int4"] == {"linear": 2}
    assert_close(program.run(x), model(x).detach(), 0.02)


@pytest.mark.parametrize("config", [int4_weights, int8_weights])
def test_torchao_embeddings(config):
    model, ids = quantized(config, nn.Sequential(nn.Embedding(500, 64))), torch.randint(500, (2, 5))
    program = ld.compile(model, (ids,), "xnnpack")
    assert program.report.file_bytes < 1.3 * 500 * 64
    assert_close(program.run(ids), model(ids).detach())


def test_weights_that_cannot_be_read_are_refused():
    x = torch.randn(3, 128)
    exported = torch.export.export(quantized(dynamic_groups(32)), (x,))
    with pytest.raises(ld.UnsupportedError, match=r"0\.weight.*compile the module itself"):
        ld.compile(exported, target="xnnpack")
    model = quantized(lambda t: t.Float8WeightOnlyConfig(set_inductor_config=False))
    with pytest.raises(ld.UnsupportedError, match=r"0\.weight.*Float8Tensor"):
        ld.compile(model, (x,), "xnnpack")
