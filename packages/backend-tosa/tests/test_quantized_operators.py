"""Everyday operators in int8 and int16x8, on the reference model and through Vela."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

import lowerdeck as ld
from lowerdeck.testing import as_module

both_schemes = pytest.mark.parametrize("scheme", ["int8", "int16x8"])
ONLY_U85 = ("U85",)
# Without int8 weights to add error, 16-bit activations must be much more accurate.
TOLERANCE_WITHOUT_WEIGHTS = {"int8": 0.04, "int16x8": 1e-3}

CHAINS = {
    "gelu": F.gelu,
    "gelu_tanh": nn.GELU("tanh"),
    "silu": F.silu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "elu": F.elu,
    "leaky_relu": F.leaky_relu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "cube": lambda x: x**3,
    "log_power": lambda x: (x * x + 1).log().sqrt(),
    "branches": lambda x: torch.where(x > 0, x.sin(), x.exp() - 1),
}


@both_schemes
@pytest.mark.parametrize("name", CHAINS)
def test_chain_is_one_table(check_integers, name, scheme):
    x = randn(4, 100)
    operators = check_integers(
        CHAINS[name], x, quantize=scheme, tolerance=TOLERANCE_WITHOUT_WEIGHTS[scheme] * 2
    )
    assert operators == ({"TABLE": 1} if scheme == "int8" else {"TABLE": 1, "RESCALE": 1})


def test_scaling_needs_no_table(check_integers):
    assert "TABLE" not in check_integers(lambda x, y: x / 8 + y, randn(50), randn(50))


def test_step_function_in_16_bits(check_integers):
    x = torch.cat([rand(20) + 0.5, -rand(20) - 0.5])
    assert "TABLE" in check_integers(torch.sign, x, quantize="int16x8")


def test_relu_vanishes_into_the_layer(check_integers):
    model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU6())
    x = randn(1, 1, 3, 3)
    operators = check_integers(model, x, then=[(randn(1, 1, 3, 3),) for _ in range(3)])
    assert set(operators) <= {"CONV2D", "RESCALE", "RESHAPE"}
    assert operators["RESCALE"] == 1


GAINS = torch.linspace(0.5, 30, 24)
ARITHMETIC = {
    "add": (lambda x, y: x + y, "ADD"),
    "sub": (lambda x, y: x - y[0], "SUB"),
    "mul": (lambda x, y: x * y, "MUL"),
    "div": (lambda x, y: x / (y.abs() + 1), "CLZ"),
    "div_negative": (lambda x, y: x / (-1 - y.abs()), "CLZ"),
    "constants": (lambda x, y: (x + GAINS, y * GAINS, x / GAINS), "MUL"),
    "maximum": (torch.maximum, "MAXIMUM"),
    "minimum": (torch.minimum, "MINIMUM"),
    "clamp": (lambda x, y: x.clamp(0.5, 1.5) + y.relu(), "ADD"),
    "prelu": (lambda x, y: F.prelu(x + y, GAINS / 30), "MUL"),
    "concat": (lambda x, y: torch.cat([x, y * 3]), "CONCAT"),
    "pad": (lambda x, y: F.pad(x + y, (1, 2), value=1.5), "PAD"),
    "strided": (lambda x, y: (x + y).T[::3, 1:], "TRANSPOSE"),
    "sum": (lambda x, y: (x.abs().sum(1), y.abs().mean(0)), "REDUCE_SUM"),
    "cumsum": (lambda x, y: (x + y).cumsum(1), "PAD"),
    "variance": (lambda x, y: (x + y).var(1), "REDUCE_SUM"),
    "normalize": (lambda x, y: F.normalize(x + y), "CLZ"),
    "softmax": (lambda x, y: (x + y).softmax(-1), "CLZ"),
    "softmax_first_axis": (lambda x, y: (x + y).softmax(0), "CLZ"),
    "log_softmax": (lambda x, y: (x + y).log_softmax(-1), "CLZ"),
    "layer_norm": (lambda x, y: F.layer_norm(x + y + 3, [24], GAINS, GAINS - 9), "CLZ"),
    "layer_norm_run_time": (lambda x, y: F.layer_norm(x, [24], y[0], y[1]), "CLZ"),
    "rms_norm": (lambda x, y: F.rms_norm(x + y, [24], GAINS), "CLZ"),
}


@both_schemes
@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic(check_integers, name, scheme):
    function, operator = ARITHMETIC[name]
    options = {"quantize": scheme, "tolerance": TOLERANCE_WITHOUT_WEIGHTS[scheme]}
    assert operator in check_integers(function, randn(12, 24), randn(12, 24), **options)


LAYERS = {
    "conv": (lambda: nn.Conv2d(3, 5, 3, 2, 1), (2, 3, 8, 8), "CONV2D"),
    "depthwise": (lambda: nn.Conv2d(3, 6, 3, groups=3), (1, 3, 8, 8), "DEPTHWISE_CONV2D"),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (1, 4, 6, 6), "CONCAT"),
    "conv1d": (lambda: nn.Conv1d(3, 4, 5, 2, 2), (1, 3, 30), "CONV2D"),
    "transposed": (lambda: nn.ConvTranspose2d(3, 4, 3, 2, 1, 1), (1, 3, 5, 4), "TRANSPOSE_CONV2D"),
    "linear": (lambda: nn.Linear(17, 9), (2, 5, 17), "CONV2D"),
    "max_pool": (lambda: nn.MaxPool2d(3, 2, 1), (1, 2, 8, 9), "MAX_POOL2D"),
    "avg_pool": (lambda: nn.AvgPool2d(2, 2, 1), (1, 2, 8, 10), "DEPTHWISE_CONV2D"),
    "avg_pool_overhanging": (lambda: nn.AvgPool2d(2, ceil_mode=True), (1, 8, 15, 15), "CONCAT"),
    "avg_pool_of_many_sizes": (
        lambda: nn.AvgPool2d(5, 1, 2, count_include_pad=False),
        (1, 8, 9, 9),
        "AVG_POOL2D",
    ),
    "global_pool": (
        lambda: nn.Sequential(nn.Conv2d(3, 40, 1), nn.AdaptiveAvgPool2d(1)),
        (1, 3, 4, 3),
        "DEPTHWISE_CONV2D",
    ),
    "nearest": (lambda: nn.Upsample(scale_factor=2), (1, 2, 3, 4), "TILE"),
    "bilinear": (lambda: nn.Upsample((7, 9), mode="bilinear"), (1, 2, 3, 5), "RESIZE"),
    "group_norm": (lambda: nn.GroupNorm(2, 4), (2, 4, 5, 5), "REDUCE_SUM"),
    "lstm": (lambda: nn.LSTM(8, 16, bidirectional=True), (3, 2, 8), "TABLE"),
    "gru": (lambda: nn.GRU(8, 16), (3, 2, 8), "TABLE"),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32), (6, 1, 16), "MATMUL"),
}
FEWER_NPUS = {
    ("bilinear", "int8"): ONLY_U85,
    ("bilinear", "int16x8"): ONLY_U85,
    ("encoder", "int16x8"): ONLY_U85,
    ("transposed", "int16x8"): ONLY_U85,
}


@both_schemes
@pytest.mark.parametrize("name", LAYERS)
def test_layer(check_integers, name, scheme):
    build, shape, operator = LAYERS[name]
    options = {"npus": FEWER_NPUS[name, scheme]} if (name, scheme) in FEWER_NPUS else {}
    model = build().eval()
    assert operator in check_integers(
        lambda x: torch.utils._pytree.tree_leaves(model(x))[0],
        randn(shape),
        quantize=scheme,
        **options,
    )


@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(3, 2, 1), (5, 1, 2), (4, 3, 2), (2, 3, 1), (30, 4, 15)]
)
def test_a_padded_average_is_rounded_once(window, stride, padding):
    pool, x = nn.AvgPool1d(window, stride, padding, count_include_pad=False), randn(1, 8, 29)
    program = ld.compile(pool, (x,), "tosa", quantize=ld.Quantize("int8", [(x,)], ranges="minmax"))
    step, result_step = (
        program.report.to_dict()[side][0]["scale"] for side in ("inputs", "outputs")
    )
    x = (x * 0.9 / step).round() * step
    assert (program.run(x) - pool(x)).abs().max() < 0.51 * result_step


def test_bias_correction_counts_only_the_positions_that_a_layer_reads():
    layer = nn.Conv1d(32, 4, 3, stride=4, padding=1, bias=False).eval()
    # Each window covers three zeros, and skips a one.
    x = torch.tensor([0.0, 0.0, 1.0, 0.0]).repeat(1, 32, 8)
    program = ld.compile(layer, (x,), "tosa", quantize=ld.Quantize("int16x8", [(x,)]))
    assert not program.run(x).any()


@both_schemes
def test_weights_computed_at_run_time(check_integers, scheme):
    def model(x, filter):
        return F.conv2d(x, filter + 0.5, GAINS[:4]), x @ x.mT

    inputs = randn(1, 2, 6, 6), randn(4, 2, 3, 3)
    assert check_integers(model, *inputs, quantize=scheme, npus=())["MATMUL"] == 2


@both_schemes
@pytest.mark.parametrize("mask", ["causal", "boolean", "additive", "constant", "filled"])
def test_masks_hide_without_ruining_the_range(check_integers, mask, scheme):
    visible = torch.ones(8, 8, dtype=torch.bool).tril(0 if mask == "filled" else -1)
    additive = torch.where(visible, 0.0, -math.inf)

    def model(q, k, v, given):
        if mask == "filled":
            return (q @ k.mT / 4).masked_fill(~given, -math.inf).softmax(-1) @ v
        chosen = {"causal": None, "constant": additive}.get(mask, given)
        return F.scaled_dot_product_attention(q, k, v, chosen, is_causal=mask == "causal")

    inputs = *(randn(1, 2, 8, 16) for _ in range(3)), additive if mask == "additive" else visible
    options = {"quantize": scheme, "npus": ONLY_U85, "tolerance": TOLERANCE_WITHOUT_WEIGHTS[scheme]}
    assert check_integers(model, *inputs, **options)["MATMUL"] == 2


@both_schemes
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_mask_made_by_arithmetic(check_integers, dtype, scheme):
    def model(scores, keep):
        return (scores + (1 - keep.float())[:, None] * torch.finfo().min).softmax(-1)

    keep = (torch.arange(32) < torch.tensor([[20], [31]])).to(dtype)
    check_integers(model, randn(2, 4, 32), keep, quantize=scheme, npus=ONLY_U85)


@both_schemes
def test_indices_and_booleans_are_never_quantized(check_integers, scheme):
    table = randn(300, 8)

    def model(tokens, keep, x):
        rows = F.embedding(tokens + 1, table)
        return torch.where(keep, rows, x), x * keep, rows + tokens[:, None] / 100, tokens * 1000

    inputs = torch.randint(299, (9,)), randn(9, 8) > 0, randn(9, 8)
    operators = check_integers(model, *inputs, quantize=scheme, npus=ONLY_U85)
    assert {"GATHER", "SELECT"} <= set(operators)


@both_schemes
def test_a_tied_table_is_a_reshape_of_the_layers_weights(check_integers, scheme):
    model = nn.Sequential(nn.Embedding(300, 32), nn.Linear(32, 300))
    model[1].weight = model[0].weight
    operators = check_integers(model, torch.randint(300, (9,)), quantize=scheme, npus=ONLY_U85)
    assert operators["GATHER"] == 2


@both_schemes
def test_comparisons(check_integers, scheme):
    def model(x, y):
        constants = x > 0, x >= 0, x < 0.5, x <= -1.5, x == 0, x != 0, x < math.inf, x > 1e30
        return *constants, x < y, x >= y, x.bool(), y.long()

    x, y = torch.arange(-20, 20).float() // 4, torch.randint(-5, 5, (40,)) + 0.5
    assert "GREATER" in check_integers(model, x, y, quantize=scheme, npus=ONLY_U85)


@both_schemes
def test_minus_infinity_is_still_told_apart(check_integers, scheme):
    def model(x):
        return x == -math.inf, x != -math.inf, x > -math.inf, x.masked_fill(x == -math.inf, 1.0)

    x = randn(6, 8).masked_fill(randn(6, 8) > 0.5, -math.inf)
    check_integers(model, x, quantize=scheme, npus=ONLY_U85)


@both_schemes
def test_a_fully_masked_row_that_calibration_never_saw_gives_zeros(scheme):
    q, k, v = (randn(1, 2, 8, 16) for _ in range(3))
    causal, first_row_masked = (torch.full((8, 8), -math.inf).triu(first) for first in (1, 0))
    quantize = ld.Quantize(scheme, [(q, k, v, causal)])
    model = as_module(F.scaled_dot_product_attention)
    result = ld.compile(model, (q, k, v, causal), "tosa", quantize=quantize).run(
        q, k, v, first_row_masked
    )
    assert not result[:, :, 0].any()
    assert result[:, :, 1].any()


@both_schemes
@pytest.mark.parametrize("size", [1e-4, 1.0, 1e4])
@pytest.mark.parametrize("length", [2, 5000])
def test_softmax_and_norms_at_any_size(check_integers, scheme, size, length):
    def model(x):
        return x.log_softmax(-1), F.layer_norm(x, [length]), F.rms_norm(x, [length], eps=1e-6)

    x = torch.linspace(-1, 1, length).expand(3, -1) * torch.tensor([[1], [0.5], [-1]]) * size
    check_integers(model, x, quantize=scheme, npus=(), tolerance=TOLERANCE_WITHOUT_WEIGHTS[scheme])


def test_norm_of_a_flat_row_is_zero(check_integers):
    x = torch.stack([randn(16), torch.full((16,), 2.0), torch.zeros(16)])
    check_integers(lambda x: F.layer_norm(x, [16], eps=1e-12), x)


@both_schemes
def test_mean_of_more_than_65536_elements(check_integers, scheme):
    x = rand(1, 2, 240, 300) + rand(1, 2, 1, 1)
    check_integers(lambda x: x.mean((2, 3)), x, quantize=scheme, npus=ONLY_U85)


@both_schemes
def test_inputs_far_past_the_calibrated_range_saturate(scheme):
    layer = nn.Linear(300, 4).requires_grad_(False)
    layer.weight.fill_(1.0)
    layer.bias.zero_()
    # These cancel, so the result's range is tiny beside the largest sum.
    balanced = torch.tensor([[1.0, -1.0] * 150])
    balanced[0, 0] += 1e-6
    quantize = ld.Quantize(scheme, [(balanced,)])
    program = ld.compile(layer.eval(), (balanced,), target="tosa", quantize=quantize)
    assert (program.run(torch.ones(1, 300)) > 0).all()


@pytest.mark.parametrize("io", ["float", "uint8", "int16"])
def test_other_input_and_output_types(check, io):
    model = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(3, 4, 3), nn.Hardswish())
    x = randn(1, 3, 12, 12)
    assert ("CAST" in check(model, x, quantize=ld.Quantize("int8", [(x,)], io=io))) == (
        io == "float"
    )


@pytest.mark.parametrize(("precision", "operator"), [("float", "EXP"), ("int16x8", "CLZ")])
def test_precision_of_one_layer(check, precision, operator):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Softmax(-1), nn.Linear(8, 4))
    x = randn(20, 8)
    quantize = ld.Quantize("int8", [(x,)], precision={"1": precision, "softmax": precision})
    assert operator in check(model, x, quantize=quantize)
