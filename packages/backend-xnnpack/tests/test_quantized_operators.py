"""Each quantized operator is quantized, delegated and accurate on the stock runtime."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing

QUICK = settings(max_examples=15, deadline=None, derandomize=True, database=None)

DENSE_LAYERS = {
    "linear": (lambda: nn.Linear(64, 9), (3, 64), "linear"),
    "linear_vector": (lambda: nn.Linear(32, 20, bias=False), (32,), "linear"),
    "linear_rank_4": (lambda: nn.Linear(32, 5), (2, 3, 4, 32), "linear"),
    "conv": (lambda: nn.Conv2d(3, 5, 3, 2, 1), (2, 3, 9, 8), "conv"),
    "pointwise": (lambda: nn.Conv2d(8, 5, 1), (2, 8, 4, 3), "conv"),
    "conv1d": (lambda: nn.Conv1d(3, 6, 4, padding="same"), (1, 3, 20), "conv"),
    "transposed": (lambda: nn.ConvTranspose2d(4, 3, 4, 2, 1), (2, 4, 5, 6), "conv_transpose"),
}
GROUPED_LAYERS = {
    "grouped": (lambda: nn.Conv2d(6, 4, (3, 2), groups=2), (1, 6, 9, 8), "conv"),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, padding=1, groups=4), (1, 4, 7, 8), "conv"),
    "depth_multiplier": (lambda: nn.Conv2d(3, 6, 3, groups=3), (1, 3, 7, 8), "conv"),
    "transposed_grouped": (
        lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2),
        (1, 4, 5, 6),
        "conv_transpose",
    ),
}
LAYERS = DENSE_LAYERS | GROUPED_LAYERS


def operators(program, precision):
    return program.report.quantization.operators.get(precision, {})


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        *((scheme, name) for scheme in ("int8", "fp16") for name in LAYERS),
        *(("dynamic-int8", name) for name in DENSE_LAYERS),
        *(("dynamic-int4", name) for name in LAYERS if name.startswith("linear")),
    ],
)
def test_layer(check, scheme, name):
    make, shape, op = LAYERS[name]
    program = check(nn.Sequential(make(), nn.ReLU()), randn(shape), quantize=scheme)
    assert operators(program, scheme)[op] == 1


@pytest.mark.parametrize("name", GROUPED_LAYERS)
def test_grouped_layers_are_not_quantized_dynamically(name):
    make, shape, op = GROUPED_LAYERS[name]
    program = ld.compile(make(), (randn(shape),), "xnnpack", quantize=ld.Quantize("dynamic-int8"))
    assert operators(program, "float")[op] == 1
    assert program.verify().outputs[0].error < 1e-5


def test_int4_falls_back_to_int8_where_blocks_do_not_fit(check):
    model = nn.Sequential(nn.Linear(33, 64), nn.Linear(64, 8))
    program = check(model, randn(4, 33), quantize="dynamic-int4")
    assert operators(program, "dynamic-int8") == operators(program, "dynamic-int4") == {"linear": 1}


def test_each_scheme_shrinks_the_weights():
    layer, x = nn.Linear(256, 256), randn(1, 256)
    for scheme, bits in {"fp16": 16, "int8": 8, "dynamic-int8": 8, "dynamic-int4": 4.5}.items():
        program = ld.compile(layer, (x,), "xnnpack", quantize=ld.Quantize(scheme, [(x,)]))
        assert program.report.memory.constant_bytes == 256 * 256 * bits / 8 + 256 * 4


BETWEEN_LAYERS = {
    "add": lambda x, y: x + y[:, :1],
    "add_constant": lambda x, y: x + torch.arange(6.0),
    "sub": lambda x, y: 1.5 - x - y,
    "mul": lambda x, y: x * y,
    "mul_square": lambda x, y: x * x,
    "mean": lambda x, y: (x + 1).mean((1, 2), keepdim=True),
    "hardswish": lambda x, y: F.hardswish(x * 3),
    "sigmoid": lambda x, y: x.sigmoid(),
    "tanh": lambda x, y: x.tanh(),
    "gelu": lambda x, y: F.gelu(x),
    "elu": lambda x, y: F.elu(x, 0.5),
    "clamp": lambda x, y: x.clamp(-0.5, 1) + x,
    "max_pool": lambda x, y: F.max_pool2d(x, 3, 2, 1),
    "reshape": lambda x, y: x.reshape(8, -1),
    "transpose": lambda x, y: x.permute(3, 1, 0, 2),
    "slice": lambda x, y: x[:, 1:3, :, 2:],
    "pad": lambda x, y: F.pad(x, (1, 2), value=-7.0),
    "concat": lambda x, y: torch.cat([x, y * 3, x, y, x, y], 1),
}


@pytest.mark.parametrize("name", BETWEEN_LAYERS)
def test_int8_operator(check, name):
    inputs = randn(2, 4, 5, 6), randn(2, 4, 5, 6)
    quantize = ld.Quantize("int8", [inputs], io="int8")
    program = check(BETWEEN_LAYERS[name], *inputs, quantize=quantize)
    assert name.replace("_constant", "").replace("_square", "") in operators(program, "int8")
    assert not operators(program, "float")


def test_operators_without_an_int8_kernel_stay_float_in_the_delegate(check):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AvgPool2d(2), nn.LeakyReLU(), nn.Conv2d(4, 4, 1))
    program = check(model, randn(1, 3, 10, 10), quantize="int8")
    assert {"avg_pool", "leaky_relu"} <= set(operators(program, "float"))
    assert operators(program, "int8")["conv"] == 2


def test_sum_of_scales_too_far_apart_stays_float(check):
    inputs = randn(4, 8), randn(4, 8) * 1e-5
    quantize = ld.Quantize("int8", [inputs], io="int8")
    program = check(lambda x, y: (x + y).tanh(), *inputs, quantize=quantize)
    assert operators(program, "float") == {"add": 1}


def test_fp16_halves_a_lookup_table(check):
    program = check(
        nn.Embedding(100, 16), torch.tensor([[3, 99]]), quantize="fp16", fallbacks=["embedding"]
    )
    assert program.report.memory.constant_bytes == 100 * 16 * 2


def tied_model():
    model = nn.Sequential(nn.Embedding(500, 128), nn.Tanh(), nn.Linear(128, 500, bias=False))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("scheme", ["dynamic-int8", "dynamic-int4"])
def test_a_tied_table_is_stored_once_in_eight_bits(check, scheme):
    tokens = torch.tensor([[3, 499, 0]])
    program = check(tied_model(), tokens, quantize=scheme, fallbacks=["embedding"])
    assert operators(program, "int8") == {"take": 1}
    assert program.report.memory.constant_bytes < 1.2 * 500 * 128


def test_a_tied_table_stays_float_on_request(check):
    quantize = ld.Quantize("dynamic-int8", precision={"embedding": "float"})
    program = check(tied_model(), torch.tensor([[3]]), quantize=quantize, fallbacks=["embedding"])
    assert operators(program, "float")["take"] == 1


def test_a_small_untied_table_is_quantized_only_on_request(check):
    model, tokens = nn.Sequential(nn.Embedding(100, 64), nn.Tanh()), torch.tensor([[3, 99]])
    plain = ld.compile(model.eval(), (tokens,), "xnnpack", quantize=ld.Quantize("dynamic-int8"))
    assert plain.report.memory.constant_bytes == 100 * 64 * 4
    quantize = ld.Quantize("dynamic-int8", precision={"0": "dynamic-int8"})
    program = check(model, tokens, quantize=quantize, fallbacks=["embedding"])
    assert program.report.memory.constant_bytes == 100 * (64 + 4)


def test_a_convolution_whose_bias_is_too_large_for_fp16_stays_float(check):
    model = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 1))
    model[2].bias.data.fill_(1013.2)
    assert operators(check(model, randn(1, 4, 6, 6), quantize="fp16"), "float")["conv"] == 1


def test_weights_too_large_for_fp16_stay_float(check):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).requires_grad_(False)
    model[0].weight[0, 0] = 1e6
    assert operators(check(model, randn(2, 4), quantize="fp16"), "float") == {"linear": 1}


@pytest.mark.parametrize("scheme", ["dynamic-int8", "dynamic-int4", "fp16"])
def test_the_steps_of_a_loop_are_quantized(check, scheme):
    program = check(nn.LSTM(32, 32), randn(5, 2, 32), quantize=scheme)
    assert operators(program, scheme) == {"linear": 2}


@pytest.mark.parametrize("scheme", ["int8", "dynamic-int8"])
def test_dynamic_shapes(check, scheme):
    model = nn.Sequential(nn.Conv1d(4, 8, 3), nn.ReLU(), nn.Conv1d(8, 4, 1))
    shapes = ({2: torch.export.Dim("length", min=5, max=40)},)
    later = [(randn(2, 4, 40),), (randn(2, 4, 5),)]
    check(model, randn(2, 4, 9), quantize=scheme, dynamic_shapes=shapes, then=later)


def test_a_shared_layer_has_scales_for_each_use(check):
    layer = nn.Linear(16, 16)

    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return self.layer(x), self.layer(x.exp() * 20)

    assert operators(check(Twice(), randn(8, 16), quantize="int8"), "int8") == {"linear": 2}


READERS = {
    "pointwise": lambda: nn.Conv2d(32, 8, 1),
    "strided_pointwise": lambda: nn.Conv2d(32, 8, 1, stride=2),
    "padded_pointwise": lambda: nn.Conv2d(32, 8, 1, padding=1),
    "unpadded": lambda: nn.Conv2d(32, 8, 3),
    "transposed": lambda: nn.ConvTranspose2d(32, 8, 1),
}


class Branches(nn.ModuleList):
    def forward(self, x):
        return [branch(x) for branch in self]


@pytest.mark.parametrize("names", list(itertools.permutations(READERS, 2)), ids="-".join)
def test_layers_of_different_kinds_read_one_dynamic_input(check, names):
    model = Branches(READERS[name]() for name in names)
    # The pixels differ in magnitude, so that using another pixel's scale changes the result.
    check(model, randn(2, 32, 5, 6) * torch.linspace(0.2, 2, 6), quantize="dynamic-int8")


def test_layers_of_one_kind_share_the_conversion_of_their_input(check, emitted_nodes):
    model = Branches(nn.Linear(32, outputs) for outputs in (8, 16, 24))
    check(
        model, randn(3, 32), quantize=ld.Quantize("dynamic-int4", precision={"2": "dynamic-int8"})
    )
    kinds = [kind for kind, _ in emitted_nodes]
    assert (kinds.count("convert"), kinds.count("fully_connected")) == (2, 3)


@QUICK
@given(
    scheme=st.sampled_from(["int8", "dynamic-int8", "fp16"]),
    channels=st.tuples(st.integers(1, 9), st.integers(2, 9)),
    window=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    stride=st.integers(1, 3),
    padding=st.integers(0, 2),
    dilation=st.integers(1, 2),
    magnitude=st.sampled_from([1e-3, 1.0, 3e4]),
    transposed=st.booleans(),
)
def test_any_convolution(
    scheme, channels, window, stride, padding, dilation, magnitude, transposed
):
    torch.manual_seed(0)
    kind = nn.ConvTranspose2d if transposed else nn.Conv2d
    layer = kind(*channels, window, stride, padding, dilation=dilation)
    x = randn(2, channels[0], 9, 8) * magnitude
    testing.check(layer, x, target="xnnpack", quantize=scheme)


@pytest.mark.parametrize(
    ("channels", "window", "stride", "padding"),
    [(3, 3, 2, 1), (3, 7, 2, 3), (1, 4, 2, 1), (2, 5, 4, 0), (3, 4, 4, 0), (3, 7, 4, 3)],
)
def test_a_strided_stem_reads_several_columns_as_one_pixel(
    check, tmp_path, channels, window, stride, padding
):
    layer = nn.Conv2d(channels, 4, window, stride, padding)
    check(layer, randn(1, channels, 9, 12), quantize="int8", dump_to=tmp_path)
    (dump,) = tmp_path.glob("*-speed-up-late.txt")
    assert f"stride=[{stride}, 1]" in dump.read_text()
