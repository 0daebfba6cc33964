"""nnlib's requirements beyond its header: exported names, releases, alignment and margins."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck.backend import LoweringTable
from lowerdeck.c_folder import Emitter
from lowerdeck.ir import Graph, Method, TensorType, Value
from lowerdeck_hifi.c_sources import SOURCES
from lowerdeck_hifi.lowerings.movement import call_transpose

STAND_INS = "".join(text for path, text in SOURCES.files.items() if path.startswith("standins/"))
PROTOTYPES = re.findall(r"^static (int ((?:xa_nn|get)_\w+)\([^{]*\))", STAND_INS, re.MULTILINE)


def compiled(model, *inputs, scheme=None):
    io = "int16" if scheme == "int16x8" else scheme
    # These tests are of the kernels, on extreme data that 8 bits cannot represent well.
    quantize = scheme and ld.Quantize(scheme, [inputs], io=io, check=False)
    return ld.compile(testing.as_module(model), inputs, "hifi5", quantize=quantize)


def test_only_exported_functions_have_stand_ins():
    """Every generated call needs a stand-in, so this also limits the calls to exported names."""
    exported = (Path(__file__).parent / "nnlib_exports.txt").read_text().splitlines()
    names = {name for _, name in PROTOTYPES}
    assert names == set(re.findall(r"\b(?:xa_nn|get)_\w+", STAND_INS))
    assert names <= set(exported)


@pytest.fixture
def build_against_header(cc, tmp_path):
    """Return a function that compiles a program against nnlib-like `restrict` prototypes."""

    def build(program, without=()):
        program.save(tmp_path / "model")
        lines = [f"{text};\n" for text, name in PROTOTYPES if name not in without]
        header = re.sub(r"\*(?=\w+[,)])", "*restrict ", "".join(lines))
        (tmp_path / "xa_nnlib_api.h").write_text(header)
        command = [*cc, "-DLOWERDECK_USE_NNLIB", "-I.", "-fsyntax-only", "model/model.c"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return build


@pytest.mark.parametrize("scheme", [None, "int8", "int16x8"])
def test_in_place_calls_compile_without_warnings(build_against_header, tmp_path, scheme):
    def model(x, y):
        x = ((x + y) * y[0] - y).clamp(-1, 1).abs()
        return torch.where(y > 0, x * x, y)

    done = build_against_header(compiled(model, randn(3, 8), randn(3, 8), scheme=scheme))
    assert (done.returncode, done.stderr) == (0, "")
    assert "IN_PLACE(" in (tmp_path / "model/model.c").read_text().partition("model_run")[2]


def test_too_old_a_release_stops_the_build_and_names_the_one_needed(build_against_header):
    program = compiled(lambda x: x.t().contiguous(), randn(3, 4))
    done = build_against_header(program, without=["xa_nn_transpose_32_32"])
    assert done.returncode
    assert "xa_nn_transpose_32_32; /* Needs nnlib 5.1.0 (HiFi 4) or 4.1.0 (HiFi 5)." in done.stderr


@pytest.mark.parametrize("spread", [4, 1e-3])
def test_softmax_of_any_row_length_and_scale(check, spread):
    inputs = [spread * randn(shape) for shape in ((3, 5), (2, 3, 13), (4, 8), (1, 7), (5, 2))]
    quantize = ld.Quantize("int8", [inputs], io="int8")
    kernels = check(lambda *xs: [x.softmax(-1) for x in xs], *inputs, quantize=quantize)
    assert "vec_softmax_asym8s_16" in kernels["softmax"]


def test_a_long_uint8_conv1d_gets_enough_scratch(self_test):
    program = compiled(nn.Conv1d(10, 8, 15), randn(1, 10, 16), scheme="uint8")
    assert program.report.memory.scratch_bytes >= 2184
    assert self_test(program, sanitized=True) == 0


@pytest.mark.parametrize("rows", [2, 5, 6])
def test_a_transpose_at_the_arenas_end_has_a_margin(self_test, rows):
    def model(x, y):
        # The result reuses the buffer of x, so y is last in the arena.
        return x.sum(), y.t().contiguous()

    program = compiled(model, randn(200), randn(rows, 12))
    assert self_test(program, sanitized=True) == 0


def test_a_transposed_constant_has_a_margin():
    emitter, data = Emitter(LoweringTable()), randn(5, 12)
    result = emitter.allocate(Value(TensorType.of(data)))
    call_transpose(emitter, result, emitter.constant(data), (5, 12), (1, 0))
    (call,) = emitter.plan(Method(Graph(), [], [])).calls
    assert torch.equal(call.pointers[1].storage.data, F.pad(data, (0, 0, 0, 2)).flatten())


@pytest.mark.parametrize(("scheme", "largest"), [("int8", (32, 32)), ("int16x8", (11, 18))])
def test_average_pools_use_nnlib_only_where_its_reciprocal_is_exact(
    self_test, kernels_of, scheme, largest
):
    def model(x, batch):
        pools = [F.avg_pool2d(x, window, 1) for window in (largest, (1, 199), (34, 35))]
        return *pools, F.avg_pool2d(batch, 2)

    program = compiled(model, rand(1, 3, 36, 210) + 9, rand(3, 3, 6, 6), scheme=scheme)
    bits = 16 if scheme == "int16x8" else 8
    assert {f"avgpool_{bits}", f"ld_avg_pool_i{bits}"} <= kernels_of(program)["avg_pool2d"]
    assert self_test(program) == 0


def test_multi_pass_functions_never_work_in_place(check):
    check(lambda x: x.abs().log().sin().cos(), randn(40))
