"""What an app sees of a `litert` file, through LiteRT's own interpreter."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck import tflite
from lowerdeck.backend import flatbuffer
from lowerdeck.ir import ops
from lowerdeck.testing import as_module, assert_close, check
from lowerdeck.tflite import schema


class Mixer(nn.Module):
    def forward(self, zebra, apple, mango):
        return zebra + apple, mango, (mango > 0).sum(), mango


def cnn():
    stem = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    block = nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 32, 1), nn.SiLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    return nn.Sequential(*stem, *block, *head).eval()


def versions(path):
    codes = flatbuffer.read(schema.MODEL, path.read_bytes())["codes"]
    return {schema.BUILTIN_NAMES[each["code"]]: each["version"] for each in codes}


def test_inputs_and_outputs_have_the_models_order_names_and_types(saved):
    inputs = randn(2, 3), randn(3), torch.tensor([3, -1, 4])
    program = check(Mixer(), *inputs, target="litert")
    interpreter = Interpreter(str(saved(program)))
    names = [port.name for port in program.report.outputs]
    assert [(x["name"], x["dtype"]) for x in interpreter.get_input_details()] == [
        ("zebra", np.float32),
        ("apple", np.float32),
        ("mango", np.int64),
    ]
    assert [y["name"] for y in interpreter.get_output_details()] == names
    assert list(interpreter.get_signature_list()) == ["forward"]
    zebra, apple, mango = (x.numpy() for x in inputs)
    results = interpreter.get_signature_runner("forward")(mango=mango, apple=apple, zebra=zebra)
    assert_close([torch.as_tensor(results[name]) for name in names], Mixer()(*inputs))


@pytest.mark.parametrize(
    ("memory_format", "transposes"), [(torch.contiguous_format, 1), (torch.channels_last, 0)]
)
def test_a_cnn_transposes_at_most_its_input_and_fuses_its_clamps(memory_format, transposes):
    x = randn(1, 3, 20, 20).contiguous(memory_format=memory_format)
    calls = check(cnn(), x, target="litert").report.kernel_calls
    assert calls.get("TRANSPOSE", 0) == transposes
    assert not {"RELU", "RELU6", "MAXIMUM", "PADV2"} & calls.keys()


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_xnnpack_takes_a_whole_cnn(saved, scheme):
    program = check(cnn(), randn(1, 3, 20, 20), target="litert", quantize=scheme)
    interpreter = Interpreter(str(saved(program)))
    interpreter.allocate_tensors()
    (delegate,) = (x for x in interpreter._get_ops_details() if x["op_name"] == "DELEGATE")
    assert interpreter.get_input_details()[0]["index"] in delegate["inputs"]
    assert list(delegate["outputs"]) == [interpreter.get_output_details()[0]["index"]]


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        (None, {"CONV_2D": 1, "DEPTHWISE_CONV_2D": 1, "FULLY_CONNECTED": 5, "PAD": 1}),
        ("int8", {"CONV_2D": 3, "DEPTHWISE_CONV_2D": 3, "FULLY_CONNECTED": 5, "PAD": 2}),
        ("dynamic-int8", {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 1, "FULLY_CONNECTED": 12}),
        ("fp16", {"CONV_2D": 1, "DEQUANTIZE": 3}),
    ],
)
def test_operators_ask_for_the_versions_that_their_types_need(saved, scheme, expected):
    program = check(cnn(), randn(1, 3, 20, 20), target="litert", quantize=scheme)
    assert expected.items() <= versions(saved(program)).items()


@pytest.mark.parametrize("delegate", ["xnnpack", "none"])
@pytest.mark.parametrize("magnitude", [1e-6, 1.0, 1e7])
def test_int4_weights_take_half_a_byte_at_any_magnitude(request, delegate, magnitude):
    if delegate == "none":
        request.getfixturevalue("without_xnnpack")
    layer = nn.Linear(256, 128).requires_grad_(False)
    for parameter in layer.parameters():
        parameter *= magnitude
    program = check(layer, randn(3, 256), target="litert", quantize="dynamic-int4")
    assert program.report.file_bytes < 0.65 * layer.weight.numel()


@pytest.mark.parametrize("io", ["int8", "uint8"])
def test_integer_inputs_and_outputs_carry_their_scales(saved, target, io):
    batches = [(randn(1, 3, 20, 20),) for _ in range(8)]
    quantize = ld.Quantize("int8", batches, io=io)
    program = check(cnn(), *batches[0], target=target, quantize=quantize)
    (details,) = Interpreter(str(saved(program))).get_input_details()
    quant = program.report.inputs[0].type.quant
    assert details["dtype"] == np.dtype(io)
    assert details["quantization"] == (quant.scale, quant.zero_point)
    assert "DEQUANTIZE" not in program.report.kernel_calls


class Accumulator(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)
        self.register_buffer("total", torch.arange(64.0))

    def add(self, x):
        self.total += self.layer(x)
        return self.total.sum()

    def peek(self, x):
        return self.layer(self.total * x)


def test_methods_are_signatures_that_share_weights_and_state(saved):
    model, x = Accumulator().eval().requires_grad_(False), randn(64)
    reference = copy.deepcopy(model)
    program = ld.compile(
        {"add": model.add, "peek": model.peek}, {"add": (x,), "peek": (x,)}, "litert"
    )
    assert program.verify().ok
    assert program.report.file_bytes < 1.3 * model.layer.weight.nbytes
    interpreter = Interpreter(str(saved(program)))
    for name in ("peek", "add", "add", "peek"):
        (result,) = interpreter.get_signature_runner(name)(x=x.numpy()).values()
        assert_close(torch.as_tensor(result), getattr(reference, name)(x))


@pytest.fixture(params=["xnnpack", "none"])
def _each_delegate(request):
    if request.param == "none":
        request.getfixturevalue("without_xnnpack")


@pytest.mark.usefixtures("_each_delegate")
class TestDynamicSizes:
    @pytest.mark.parametrize("scheme", [None, "int8"])
    def test_a_cnn_on_any_batch_and_image(self, scheme):
        shapes = [{0: Dim("n", max=4), 2: Dim("h", min=9, max=40), 3: Dim("w", min=9, max=40)}]
        first, *others = [
            (randn(n, 3, h, w),) for n, h, w in [(2, 20, 16), (1, 9, 40), (4, 33, 10)]
        ]
        check(cnn(), *first, then=others, target="litert", dynamic_shapes=shapes, quantize=scheme)

    def test_a_transformer_layer_on_any_length(self):
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        shapes = [{0: Dim("batch", max=3), 1: Dim("length", max=50)}]
        others = [(randn(3, 50, 16),), (randn(2, 2, 16),)]
        check(layer, randn(2, 7, 16), then=others, target="litert", dynamic_shapes=shapes)

    def test_a_recurrent_layer_on_any_length(self):
        layer, shapes = nn.GRU(4, 8, bidirectional=True), [{0: Dim("steps", max=20)}]
        others = [(randn(20, 2, 4),), (randn(2, 2, 4),)]
        check(layer, randn(5, 2, 4), then=others, target="litert", dynamic_shapes=shapes)

    def test_sizes_in_arithmetic_slices_and_results(self):
        def model(x):
            n = x.shape[0]
            moved = x[1:], x[::2], x[-2:], F.pad(x, (0, 0, 1, n)), x.flip(0), x[:1].expand(n, 3)
            return *moved, torch.arange(n) * n, x.mean(0), x.cumsum(0), (x @ x.T).tril(), n * 2

        others, shapes = [(randn(9, 3),), (randn(4, 3),)], [{0: Dim("n", min=4, max=9)}]
        check(model, randn(6, 3), then=others, target="litert", dynamic_shapes=shapes)


def test_the_file_itself_refuses_a_size_outside_its_range(saved):
    size = Dim("size", min=3, max=8)
    program = check(torch.add, randn(4), randn(4), target="litert", dynamic_shapes=[{0: size}] * 2)
    path = saved(program)
    session = tflite.tflite_runner("litert", tflite.LITERT, tflite.LiteRtInterpreter).open(path)
    assert tflite.describe(path).inputs[0].type.with_ranges() == "float32[3..8]"
    for sizes in [(9, 9), (2, 2), (4, 1)]:
        with pytest.raises(ops.CheckFailedError, match=r"must have the shape of float32\[3..8\]"):
            session.run(list(map(randn, sizes)))
    assert_close(session.run([torch.ones(8)] * 2), [torch.full([8], 2.0)])


def test_sines_near_their_zeros_and_of_large_angles():
    def model(x, positions):
        return x.tan(), (positions * 0.7).sin() * 2

    check(model, torch.tensor([0.3, 1.5705, -4.712]), torch.arange(50_000, 50_020), target="litert")


def test_bfloat16_inputs_are_refused():
    with pytest.raises(ld.UnsupportedError, match="bfloat16"):
        ld.compile(as_module(torch.sin), (randn(4).bfloat16(),), "litert")


@pytest.mark.parametrize("scheme", [None, "int8", "dynamic-int8", "fp16"])
@pytest.mark.parametrize(("window", "multiplier", "parts"), [(7, 1, 3), (3, 2, 2), (5, 1, 1)])
def test_a_depthwise_convolution_without_a_kernel_is_split(scheme, window, multiplier, parts):
    layer = nn.Conv2d(16, 16 * multiplier, window, padding="same", groups=16)
    model = nn.Sequential(nn.Conv2d(16, 16, 3), nn.Tanh(), layer, nn.ReLU()).eval()

    def convolutions(**options):
        program = check(model, randn(1, 16, 12, 11), target="litert", quantize=scheme, **options)
        return program.report.kernel_calls["DEPTHWISE_CONV_2D"]

    assert convolutions(options={"split_depthwise": False}) == 1
    assert convolutions() == parts


def test_a_split_depthwise_convolution_takes_any_size_and_spreads_no_infinity():
    layer, sizes = nn.Conv2d(4, 4, 7, padding=3, groups=4).eval(), {3: Dim("width", min=2, max=30)}
    x = randn(1, 4, 16, 20)
    x[0, 1, 3, 17] = torch.inf
    program = check(layer, randn(1, 4, 16, 9), target="litert", dynamic_shapes=[sizes], then=[[x]])
    assert program.report.kernel_calls["DEPTHWISE_CONV_2D"] > 1
