"""The stand-ins against TensorFlow Lite Micro, whose arithmetic nnlib is written to match."""

import ctypes
import math
import platform
import subprocess
import sys
from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest
import torch

from lowerdeck_hifi import curves
from lowerdeck_hifi.c_sources import SOURCES

if (sys.platform, platform.machine(), sys.version_info[:2]) != ("linux", "x86_64", (3, 11)):
    pytest.skip("tflite-micro's wheel is for Python 3.11 on x86-64 Linux.", allow_module_level=True)

from tflite_micro.python.tflite_micro import runtime
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

RNG = np.random.default_rng(0)
ASYMMETRIC = {np.int8: "asym8s", np.uint8: "asym8u", np.int16: "asym16s"}
LAYER_TYPES = {np.int8: "sym8sxasym8s", np.int16: "sym8sxsym16s"}
both_widths = pytest.mark.parametrize("dtype", [np.int8, np.int16])


@dataclass
class Tensor:
    data: np.ndarray
    scales: list = field(default_factory=list)
    zero: int = 0
    is_constant: bool = False
    axis: int = 0

    @property
    def scale(self):
        return float(np.float32(self.scales[0]))

    @property
    def limits(self):
        return int(np.iinfo(self.data.dtype).min), int(np.iinfo(self.data.dtype).max)


def random(shape, dtype, scale, zero=0):
    """Return a random tensor. An int16 one is symmetric, with the float range of an int8 one."""
    limits, is_int16 = np.iinfo(dtype), dtype is np.int16
    data = RNG.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return Tensor(data, [scale / 256 if is_int16 else scale], 0 if is_int16 else zero)


def split(factor):
    fraction, shift = math.frexp(factor)
    return round(fraction * 2**31), shift


def in_tflite_micro(operator, options, inputs, output):
    """Run a model of one operator in TensorFlow Lite Micro, and return its output."""
    model, graph = schema.ModelT(), schema.SubGraphT()
    model.version, model.buffers, model.subgraphs, graph.tensors = (
        3,
        [schema.BufferT()],
        [graph],
        [],
    )
    for each in (*inputs, output):
        tensor, buffer = schema.TensorT(), schema.BufferT()
        tensor.shape, tensor.buffer = list(each.data.shape), len(model.buffers)
        tensor.type = getattr(schema.TensorType, each.data.dtype.name.upper())
        buffer.data = np.frombuffer(each.data.tobytes(), np.uint8) if each.is_constant else None
        if len(each.scales):
            quantization = tensor.quantization = schema.QuantizationParametersT()
            quantization.scale, quantization.quantizedDimension = list(each.scales), each.axis
            quantization.zeroPoint = [each.zero] * len(each.scales)
        graph.tensors.append(tensor)
        model.buffers.append(buffer)
    code, call = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, operator)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    call.inputs, call.outputs = list(range(len(inputs))), [len(inputs)]
    if options:
        kind, fields = options
        call.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        call.builtinOptions = getattr(schema, f"{kind}T")(**fields)
    graph.inputs = [index for index, each in enumerate(inputs) if not each.is_constant]
    model.operatorCodes, graph.operators, graph.outputs = [code], [call], call.outputs
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = runtime.Interpreter.from_bytes(bytes(builder.Output()), arena_size=1 << 22)
    for position, index in enumerate(graph.inputs):
        interpreter.set_input(inputs[index].data, position)
    interpreter.invoke()
    return interpreter.get_output(0)


def aligned(array):
    room = np.zeros(array.nbytes + 16, np.uint8)
    start = -room.ctypes.data % 16
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def to_argument(x):
    if isinstance(x, Tensor):
        x = x.data
    if isinstance(x, tuple | list):
        x = np.array(x, np.int32)
    if isinstance(x, np.ndarray):
        return aligned(x).ctypes.data_as(ctypes.c_void_p)
    return ctypes.c_float(x) if isinstance(x, float) else x


SCRATCH = np.zeros(1 << 20, np.uint8)


@pytest.fixture
def compare(cc, tmp_path):
    """Return a function that asserts that an nnlib stand-in gives exactly the expected bits.

    Its `arguments` are those that follow the output pointer in the kernel's signature.
    """

    def call(expected, name, *arguments):
        headers = SOURCES.headers_for([f"xa_nn_{name}"])
        for path, text in headers.items():
            (tmp_path / path).parent.mkdir(exist_ok=True)
            (tmp_path / path).write_text(text)
        lines = [f"#include <{each}.h>" for each in ("math", "stddef", "stdint", "string")]
        lines += [f'#include "{path}"' for path in headers]
        lines += [f"void (*kernel)(void) = (void (*)(void))xa_nn_{name};\n"]
        (tmp_path / "kernel.c").write_text("\n".join(lines))
        library = tmp_path / f"{name}.so"
        subprocess.run([*cc, "-shared", "-fPIC", tmp_path / "kernel.c", "-o", library], check=True)
        address = ctypes.c_void_p.in_dll(ctypes.CDLL(library), "kernel").value
        result = aligned(np.zeros_like(expected))
        kernel = ctypes.CFUNCTYPE(ctypes.c_int)(address)
        assert kernel(result.ctypes.data_as(ctypes.c_void_p), *map(to_argument, arguments)) == 0
        assert len(np.unique(expected)) > 15, "the scales leave too little to compare"
        np.testing.assert_array_equal(result, expected)

    return call


def layer(x, y, shape, axis=0):
    """Return a weight, a bias, and the quantization arguments of a per-channel kernel."""
    channels = shape[axis]
    scales = RNG.uniform(0.002, 0.004, channels).astype(np.float32)
    weight = Tensor(RNG.integers(-127, 128, shape, np.int8), scales, 0, True, axis)
    sums = np.int32 if x.data.dtype == np.int8 else np.int64
    bias = Tensor(RNG.integers(-9999, 9999, channels, sums), scales * x.scale, 0, True)
    multipliers, shifts = zip(*(split(x.scale * float(s) / y.scale) for s in scales), strict=True)
    return weight, bias, (-x.zero, multipliers, shifts, y.zero)


# Height and width 31 and 20 with a 3x5 window, strides 2 down and 1 across, and SAME padding.
WINDOW = {"strideH": 2, "strideW": 1, "fusedActivationFunction": 1}
GEOMETRY = (1, 2, 2, 1, 16, 20)


@both_widths
def test_convolution(compare, dtype):
    x, y = random((1, 31, 20, 5), dtype, 0.05, 7), random((1, 16, 20, 40), dtype, 0.2, -30)
    weight, bias, scaling = layer(x, y, (40, 3, 5, 5))
    expected = in_tflite_micro("CONV_2D", ("Conv2DOptions", WINDOW), [x, weight, bias], y)
    arguments = (x, weight, bias, 31, 20, 5, 3, 5, 40, *GEOMETRY, *scaling, 0, SCRATCH)
    name = f"conv2d_std_v2_per_chan_{LAYER_TYPES[dtype]}"
    compare(expected, name, *arguments, y.zero, y.limits[1], None)


@both_widths
def test_grouped_convolution(compare, dtype):
    x, y = random((1, 31, 20, 15), dtype, 0.05, 7), random((1, 16, 20, 12), dtype, 0.2, -30)
    weight, bias, scaling = layer(x, y, (12, 3, 5, 5))
    options = "Conv2DOptions", WINDOW | {"fusedActivationFunction": 0}
    expected = in_tflite_micro("CONV_2D", options, [x, weight, bias], y)
    arguments = (x, weight, bias, 31, 20, 15, 3, 5, 5, 1, 1, 12, *GEOMETRY, *scaling, 0, SCRATCH)
    compare(expected, f"conv2d_per_chan_{LAYER_TYPES[dtype]}", *arguments)


@both_widths
def test_depthwise_convolution(compare, dtype):
    x, y = random((1, 31, 20, 21), dtype, 0.05, 7), random((1, 16, 20, 42), dtype, 0.1, -30)
    weight, bias, scaling = layer(x, y, (1, 3, 5, 42), axis=3)
    options = "DepthwiseConv2DOptions", WINDOW | {"depthMultiplier": 2}
    expected = in_tflite_micro("DEPTHWISE_CONV_2D", options, [x, weight, bias], y)
    arguments = (weight, x, bias, 31, 20, 21, 3, 5, 2, *GEOMETRY, *scaling, 0, 0, SCRATCH)
    name = f"conv2d_depthwise_v2_per_chan_{LAYER_TYPES[dtype]}"
    compare(expected, name, *arguments, y.zero, y.limits[1], None)


@both_widths
def test_linear(compare, dtype):
    x, y = random((300, 33), dtype, 0.05, -9), random((300, 80), dtype, 0.2, 4)
    weight, bias, scaling = layer(x, y, (80, 33))
    options = "FullyConnectedOptions", {}
    expected = in_tflite_micro("FULLY_CONNECTED", options, [x, weight, bias], y)
    if dtype is np.int16:
        name, layout = "conv2d_pointwise_v2_per_chan_sym8sxsym16s", (300, 1, 33, 80, *scaling, 0)
    else:
        name = "matmul_v2_per_chan_sym8sxasym8s_asym8s"
        layout = (80, 33, 33, 300, 33, 80, 1, *scaling)
    compare(expected, name, weight, x, bias, *layout, *y.limits, None)


@both_widths
def test_matmul(compare, dtype):
    a, b = random((1, 150, 9), dtype, 1 / 16, -9), random((1, 90, 9), dtype, 1 / 32, 5)
    y = random((1, 150, 90), dtype, 0.7, 4)
    expected = in_tflite_micro("BATCH_MATMUL", ("BatchMatMulOptions", {"adjY": True}), [a, b], y)
    scaling = (-b.zero, -a.zero, *split(a.scale * b.scale / y.scale), y.zero)
    columns = np.append(b.data.mT, np.zeros(16, dtype))
    tensors = ((1, 1, *y.data.shape), columns, (1, 1, 1, 9, 90), a, (1, 1, *a.data.shape))
    name = "batch_matmul_{0}x{0}_{0}".format("sym16s" if dtype is np.int16 else "asym8s")
    compare(expected, name, *tensors, 1, 0, *scaling, SCRATCH)
    if dtype is np.int16:
        tensors = ((1, 1, *y.data.shape), b, (1, 1, *b.data.shape), a, (1, 1, *a.data.shape))
        compare(expected, name, *tensors, 0, 0, *scaling, SCRATCH)
        return
    layout = (None, 90, 9, 9, 150, 9, 90, 1)
    compare(expected, "matmul_asym8sxasym8s_asym8s", b, a, *layout, *scaling)
    # TensorFlow Lite Micro has no uint8, which is the same numbers moved up by 128.
    moved = [x.view(np.uint8) ^ 128 for x in (expected, b.data, a.data)]
    scaling = (-b.zero - 128, -a.zero - 128, *scaling[2:4], y.zero + 128)
    compare(moved[0], "matmul_asym8uxasym8u_asym8u", *moved[1:], *layout, *scaling)
    name, no_bias = "fully_connected_asym8uxasym8u_asym8u", [0] * 90
    compare(moved[0][0, 0], name, *moved[1:], no_bias, 9, 90, *scaling[1::-1], *scaling[2:])


@both_widths
@pytest.mark.parametrize("name", ["add", "sub", "mul"])
def test_arithmetic(compare, dtype, name):
    a, b = random((9, 1, 50, 8), dtype, 0.05, 3), random((1, 7, 50, 1), dtype, 0.031, -20)
    y = random((9, 7, 50, 8), dtype, 0.11, 9)
    options = f"{name.title()}Options", {} if name == "mul" else {"potScaleInt16": False}
    expected = in_tflite_micro(name.upper(), options, [a, b], y)
    type, shape = ASYMMETRIC[dtype], y.data.shape
    if name != "mul":
        bits, common = 20 if dtype is np.int8 else 15, 2 * a.scale
        terms = [
            n for x in (a, b) for n in (x, x.data.shape, -x.zero, *split(x.scale / common)[::-1])
        ]
        back = split(common / 2**bits / y.scale)[::-1]
        arguments = (shape, y.zero, *back, *y.limits, *terms, bits)
    elif dtype is np.int8:
        factors = (a, a.data.shape, -a.zero, b, b.data.shape, -b.zero)
        arguments = (shape, y.zero, *split(a.scale * b.scale / y.scale)[::-1], *y.limits, *factors)
    else:
        type, factors = "sym16s", (a, a.data.shape, b, b.data.shape)
        arguments = (shape, *split(a.scale * b.scale / y.scale)[::-1], *y.limits, *factors)
    compare(expected, f"elm_{name}_broadcast_4D_{type}x{type}_{type}", *arguments)


@both_widths
@pytest.mark.parametrize(("operator", "kind"), [("AVERAGE", "avg"), ("MAX", "max")])
def test_pools(compare, dtype, operator, kind):
    x, y = random((1, 31, 20, 9), dtype, 0.05, 7), random((1, 16, 20, 9), dtype, 0.05, 7)
    options = "Pool2DOptions", {"strideH": 2, "strideW": 1, "filterHeight": 3, "filterWidth": 5}
    expected = in_tflite_micro(f"{operator}_POOL_2D", options, [x], y)
    name = f"{kind}pool_{8 * x.data.itemsize}"
    compare(expected, name, x, 31, 20, 9, 3, 5, *GEOMETRY, 0, 0, SCRATCH)


@both_widths
def test_mean(compare, dtype):
    x, y = random((40, 4, 8, 50), dtype, 0.05, 7), random((40, 1, 1, 50), dtype, 0.013, -3)
    axes = Tensor(np.array([1, 2], np.int32), is_constant=True)
    expected = in_tflite_micro("MEAN", ("ReducerOptions", {"keepDims": True}), [x, axes], y)
    scaling = (x.zero, *split(x.scale / y.scale / 32), y.zero)
    name = f"reduce_mean_4D_{ASYMMETRIC[dtype]}_{ASYMMETRIC[dtype]}"
    compare(expected, name, y.data.shape, x, x.data.shape, axes, 4, 4, 2, *scaling, SCRATCH)


@pytest.mark.parametrize("scale", [0.01, 0.07, 0.3])
def test_softmax(compare, scale):
    x = random((1, 300), np.int8, scale, 5)
    y = Tensor(np.zeros((1, 300), np.int16), [2.0**-16], -(2**15))
    expected = in_tflite_micro("SOFTMAX", ("SoftmaxOptions", {"beta": 1.0}), [x], y)
    multiplier, shift = split(x.scale * 2**26)
    least_difference = -((31 << 26) >> shift)
    compare(expected, "vec_softmax_asym8s_16", x, least_difference, shift, multiplier, 300, SCRATCH)


@pytest.mark.parametrize("scale", [0.02, 0.1])
def test_int16_softmax(compare, scale):
    x, y = random((1, 300), np.int16, scale), Tensor(np.zeros((1, 300), np.int16), [2.0**-15])
    expected = in_tflite_micro("SOFTMAX", ("SoftmaxOptions", {"beta": 1.0}), [x], y)
    factor = split(x.scale / curves.EXPONENT_SCALE)
    compare(expected, "vec_softmax_sym16s_16", x, *factor[::-1], 300)
    assert curves.softmax(torch.tensor(x.data).long(), factor, False).tolist() == expected.tolist()


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(("operator", "name"), [("LOGISTIC", "sigmoid"), ("TANH", "tanh")])
def test_int16_curves_at_every_input(compare, operator, name, shift):
    x = Tensor(np.arange(-32768, 32768).astype(np.int16), [2.0 ** (shift - 12)])
    expected = in_tflite_micro(operator, None, [x], Tensor(x.data, [2.0**-15]))
    compare(expected, f"vec_{name}_sym16s_sym16s", x, 0, shift, 65536)
    assert getattr(curves, name)(torch.tensor(x.data).long(), shift).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("source", "result"),
    [(np.int8, np.int8), (np.int8, np.int16), (np.int16, np.int8), (np.int16, np.int16)],
)
def test_requantize(compare, source, result):
    x, y = random((9999,), source, 0.05, 7), random((9999,), result, 0.17, -3)
    expected = in_tflite_micro("QUANTIZE", None, [x], y)
    name = f"elm_requantize_{ASYMMETRIC[source]}_{ASYMMETRIC[result]}"
    compare(expected, name, x, x.zero, y.zero, *split(x.scale / y.scale)[::-1], 9999)


@both_widths
def test_quantize_and_dequantize(compare, dtype):
    # TFLite Micro divides where nnlib multiplies by the reciprocal. For this scale they agree.
    stored = random((9999,), dtype, 1 / 32, 7)
    floats = Tensor((RNG.integers(-9999, 9999, 9999) * stored.scale / 4).astype(np.float32))
    expected, type = in_tflite_micro("QUANTIZE", None, [floats], stored), ASYMMETRIC[dtype]
    compare(expected, f"elm_quantize_f32_{type}", floats, stored.scale, stored.zero, 9999)
    stored = random((9999,), dtype, 0.013, 7)
    expected = in_tflite_micro("DEQUANTIZE", None, [stored], floats)
    compare(expected, f"elm_dequantize_{type}_f32", stored, stored.zero, stored.scale, 9999)
