"""nnlib's specialized kernels are called where they save work, and only where they are accurate."""

import pytest
import torch
from torch import nn, rand, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck_hifi import curves

IO = {"int8": "int8", "uint8": "uint8", "int16x8": "int16"}


@pytest.fixture
def calls(cc, self_test):
    """Return a function that checks a model against PyTorch and its self-test, and lists calls."""

    def run(model, *inputs, scheme=None, sanitized=False):
        # The compile's check would widen the ranges of a single batch, on which the choice depends.
        quantize = scheme and ld.Quantize(scheme, [inputs], io=IO[scheme], check=False)
        program = testing.check(model, *inputs, target="hifi4", quantize=quantize)
        assert self_test(program, sanitized=sanitized) == 0
        return {name.removeprefix("xa_nn_"): n for name, n in program.report.kernel_calls.items()}

    return run


class Each(nn.ModuleList):
    """Applies each module to an input of its own."""

    def forward(self, *inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_a_grouped_convolution_is_one_call_for_each_image(calls, scheme):
    model = Each(
        [
            nn.Sequential(nn.Conv2d(6, 8, 3, (2, 1), 1, groups=2), nn.Hardtanh(0.2, 0.7)),
            nn.Conv1d(12, 9, 4, 2, groups=3),
            nn.Conv1d(8, 4, 1, groups=4),
            nn.Conv1d(4, 6, 3, dilation=2, groups=2),
        ]
    )
    inputs = randn(2, 6, 8, 5), randn(1, 12, 21), randn(1, 8, 9), randn(1, 4, 40)
    found = calls(model, *inputs, scheme=scheme, sanitized=True)
    assert found[f"conv2d_per_chan_sym8sx{'asym8s' if scheme == 'int8' else 'sym16s'}"] == 5
    assert not [name for name in found if "conv2d_std" in name or "concat" in name]


@pytest.mark.parametrize("scheme", [None, "uint8"])
def test_other_types_convolve_group_by_group(calls, scheme):
    found = calls(nn.Conv1d(8, 6, 3, groups=2), randn(1, 8, 9), scheme=scheme)
    assert found[f"conv2d_std_{'asym8uxasym8u' if scheme else 'f32'}"] == 2


@pytest.mark.usefixtures("cc")
@pytest.mark.parametrize("scheme", [None, "int8"])
def test_a_grouped_transposed_convolution_multiplies_no_inserted_zeros(scheme):
    model = Each(
        [
            nn.ConvTranspose2d(4, 6, (2, 6), (2, 3), (0, 1), (1, 2), groups=2),
            nn.ConvTranspose1d(5, 10, 8, 4, 2, groups=5),
        ]
    )
    inputs = randn(2, 4, 8, 12), randn(1, 5, 30)
    report = testing.check(model, *inputs, target="hifi4", quantize=scheme).report
    macs = sum(layer["macs"] for layer in report.to_dict()["estimate"]["layers"])
    assert macs < 1.3 * (inputs[0].numel() * 3 * 12 + inputs[1].numel() * 2 * 8)


@pytest.mark.parametrize("scheme", [None, "uint8"])
def test_a_layer_of_one_row_is_fully_connected(calls, scheme):
    model = Each([nn.Linear(16, 9), nn.Linear(16, 9), nn.Linear(7, 9)])
    found = calls(model, randn(1, 16), randn(2, 16), randn(7), scheme=scheme)
    if scheme:
        assert found["fully_connected_asym8uxasym8u_asym8u"] == 2
    else:
        assert found == {"fully_connected_f32": 1, "matmul_f32xf32_f32": 2}


@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
def test_a_product_of_few_rows_needs_no_transpose(calls, scheme):
    inputs = rand(3, 1, 21), randn(3, 21, 5), randn(12, 7), randn(7, 9)
    found = calls(lambda a, b, c, d: (a @ b, c @ d), *inputs, scheme=scheme, sanitized=True)
    type = "asym8s" if scheme == "int8" else "sym16s"
    assert found == {f"batch_matmul_{type}x{type}_{type}": 4}


def test_16_bit_curves_use_nnlib_unless_its_fixed_scales_are_too_coarse(calls):
    def model(*xs):
        return [x.sigmoid() for x in xs[:3]] + [x.tanh() for x in xs[3:]]

    wide, huge, tiny = (torch.linspace(-limit, limit, 999) for limit in (7, 300, 0.01))
    inputs = wide, huge, wide / 7 - 6, wide.clone(), tiny
    found = calls(model, *inputs, scheme="int16x8")
    assert found["vec_sigmoid_sym16s_sym16s"] == found["ld_table_i16"] == 2
    assert found["vec_tanh_sym16s_sym16s"] == 1


def test_only_a_build_with_nnlib_loosens_the_self_test(tmp_path):
    x = 3 * randn(99)
    quantize = ld.Quantize("int16x8", [(x,)], io="int16")
    ld.compile(nn.Sigmoid(), (x,), "hifi5", quantize=quantize).save(tmp_path / "model")
    text = (tmp_path / "model/model_self_test.c").read_text()
    with_nnlib, _, rest = text.partition("#ifdef LOWERDECK_USE_NNLIB")[2].partition("#else")
    assert "TOLERANCE 0.1f" in with_nnlib
    assert "TOLERANCE 0.0f" in rest


def test_a_16_bit_softmax_uses_nnlib_unless_a_long_tail_would_leak(calls):
    inputs = 6 * randn(3, 13), randn(5, 16), 9 * randn(2, 17)
    found = calls(lambda *xs: [x.softmax(-1) for x in xs], *inputs, scheme="int16x8")
    assert found["vec_softmax_sym16s_16"] == 3 + 5


@pytest.mark.parametrize("shift", [0, 1, 13])
def test_the_curves_are_within_two_steps_at_every_input(shift):
    x = torch.arange(-32768, 32768)
    real = x.double() * curves.INPUT_SCALE * 2**shift
    for ours, exact in ((curves.sigmoid, torch.sigmoid), (curves.tanh, torch.tanh)):
        assert (ours(x, shift) - exact(real) / curves.RESULT_SCALE).abs().max() < 2
