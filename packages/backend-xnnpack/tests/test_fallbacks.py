"""What XNNPACK refuses runs on the runtime's kernels, is reported, and is still right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn

import lowerdeck as ld
from lowerdeck.testing import as_module

# The function, and the operators that it leaves off the target.
ON_FLOATS = {
    "round": (torch.round, ["round"]),
    "atan2": (lambda x: torch.atan2(x, x.t()), ["atan2"]),
    "remainder": (lambda x: x % 0.7, ["remainder"]),
    "floor_divide": (lambda x: x // 0.7, ["floor_divide"]),
    "pow": (lambda x: x.abs() ** x, ["pow"]),
    "cumsum": (lambda x: x.cumsum(1), ["cumsum"]),
    "where": (lambda x: torch.where(x > 0, x, x.t()), ["gt", "where"]),
    "topk": (lambda x: tuple(x.topk(2)), ["topk"]),
    "sort": (lambda x: tuple(x.sort(0)), ["sort"]),
    "any": (lambda x: (x > 1).any(0), ["gt", "any"]),
    "gather": (lambda x: x.gather(1, x.argmax(1, keepdim=True)), ["gather"]),
    "cond": (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), ["gt"]),
}


@pytest.mark.parametrize("name", ON_FLOATS)
def test_kernel(check, name):
    function, expected = ON_FLOATS[name]
    program = check(function, randn(4, 4) * 2, fallbacks=expected)
    assert all(entry.reasons and entry.kernels for entry in program.report.fallbacks)


def test_embedding(check):
    check(nn.Embedding(9, 4), randint(9, (2, 3)), fallbacks=["embedding"])


def test_negative_and_paired_indices(check):
    def model(x, i, j):
        y = x.clone()
        y[i, j] = -1.0
        return x[i], x[:, j], x[i[:, None], j], y

    check(model, randn(4, 5, 2), torch.tensor([-1, 0, 2]), torch.tensor([4, -2, 0]), fallbacks=None)


def test_an_index_out_of_range_is_an_error_and_not_the_next_row(check):
    x, rows = randn(4, 5), torch.tensor([0, 1])
    program = check(lambda x, i, j: x[i, j], x, rows, rows, fallbacks=None)
    with pytest.raises(ld.LowerdeckError, match="runtime failed"):
        program.run(x, rows, torch.tensor([0, 5]))
    assert torch.equal(program.run(x, rows, rows), x[rows, rows])


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64], ids=str)
def test_integer_arithmetic(check, dtype):
    def model(a, b):
        arithmetic = a - b, a * b, a // b, a % b, a / b, a.abs(), a.clamp(2, 9), a & b, a.maximum(b)
        moved = a.t(), a[:, 1:], torch.cat([a, b]), F.pad(a, (1, 0), value=3)
        return *arithmetic, *moved, a.sum(0), a.amax(1), a.argmin(1), a.cumsum(1), a <= b, a @ b.t()

    low = 0 if dtype == torch.uint8 else -11
    check(
        model,
        randint(low, 11, (3, 4), dtype=dtype),
        randint(1, 5, (3, 4), dtype=dtype),
        fallbacks=None,
    )


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-4), (torch.float16, 1e-2)], ids=str
)
def test_other_float_types_run_on_kernels_and_say_so(check, dtype, tolerance):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.Hardswish(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2),
        nn.PReLU(),
        nn.AvgPool2d(3, 1, 1),
        nn.Upsample(size=5, mode="bilinear"),
        nn.Flatten(2),
        nn.LayerNorm(25),
        nn.Linear(25, 3),
        nn.GELU(),
        nn.Softmax(-1),
    ).to(dtype)
    program = check(model, randn(1, 2, 6, 6, dtype=dtype), fallbacks=None, tolerance=tolerance)
    if dtype == torch.float16:
        assert [entry.op for entry in program.report.fallbacks] == ["cast", "cast"]
        assert "but one is float16" in str(program.report)
    else:
        assert "tensors are float32, but one is float64" in str(program.report)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_layers_of_narrow_floats_run_in_the_delegate_and_do_not_overflow(check, dtype):
    model = nn.Sequential(nn.RMSNorm(64), nn.Linear(64, 64)).to(dtype)
    check(model, randn(1, 64, dtype=dtype) * 1000, fallbacks=["cast"], tolerance=1e-2)


def test_a_fallback_names_its_line_module_and_kernel():
    class Head(nn.Module):
        def forward(self, x):
            return x.cumsum(0)  # the line to find

    program = ld.compile(nn.Sequential(nn.ReLU(), Head()), (randn(3),), target="xnnpack")
    (entry,) = program.report.fallbacks
    assert entry.source == f"{__file__}:{Head.forward.__code__.co_firstlineno + 1}"
    assert (entry.op, entry.module, list(entry.kernels)) == ("cumsum", "1", ["aten::cumsum.out"])
    assert "1 of 2 operators is not on xnnpack" in str(program.report)
    assert "the line to find" in str(program.report)


def test_a_model_of_torch_layers_only_gives_the_module_path():
    model = nn.Sequential(nn.Identity(), nn.Embedding(5, 2))
    (entry,) = ld.compile(model, (randint(5, (3,)),), target="xnnpack").report.fallbacks
    assert entry.source == "module 1"


def test_strict_lists_every_fallback():
    with pytest.raises(ld.UnsupportedError, match=r"(?s)2 operators.*strict.*round.*cumsum"):
        ld.compile(
            as_module(lambda x: x.round().cumsum(0)), (randn(3),), target="xnnpack", strict=True
        )


def test_every_operator_that_nothing_runs_is_listed_at_once():
    class Model(nn.Module):
        def forward(self, x):
            return torch.linalg.det(x), x.lgamma(), x.unique(dim=0)

    with pytest.raises(ld.UnsupportedError) as raised:
        ld.compile(Model(), (randn(3, 3),), target="xnnpack")
    for expected in ("det", "lgamma", "unique_dim", f"{__file__}:", "lowerdeck ops"):
        assert expected in str(raised.value)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_missing_operator_is_not_reported_as_a_type_problem(dtype):
    with pytest.raises(ld.UnsupportedError, match=r"xnnpack has no `aten\.linalg_inv") as raised:
        ld.compile(as_module(torch.linalg.inv), (torch.eye(2, dtype=dtype),), target="xnnpack")
    assert "float32" not in str(raised.value)


def test_a_type_is_reported_where_it_prevents_a_rewrite():
    program = ld.compile(as_module(torch.log1p), (randn(3).double(),), target="xnnpack")
    assert "one is float64" in program.report.fallbacks[0].reasons[0]


def test_a_type_that_a_kernel_lacks_is_refused_when_compiling():
    with pytest.raises(ld.UnsupportedError, match="the data is bool"):
        ld.compile(as_module(lambda x: x.topk(2).values), (randn(3) > 0,), target="xnnpack")


def test_every_listed_kernel_of_a_pytorch_operator_runs(check):
    def on_floats(x, index):
        unary = (
            torch.acos, torch.asin, torch.asinh, torch.atan, torch.atanh, torch.cosh, torch.sinh,
            torch.tan, torch.isinf, torch.isnan, torch.sign,
        )  # fmt: skip
        image, grid = x[None, None], torch.stack([x, x.t()], -1)[None]
        return (
            [function(x) for function in unary],
            (
                torch.acosh(x + 1),
                x.fmod(0.3),
                x.fmod(x.t() + 1),
                (x.double().expm1(), x.double().log1p(), x.double().prod(), x.double().prod(1)),
                torch.cdist(*[x.repeat(40, 64)] * 2, p=1),
                F.pdist(x),
            ),
            (x.scatter(1, index, x), x.scatter(0, index, 2.0), x.scatter_add(-1, index.int(), x)),
            (x.masked_scatter(x > 0.5, x), x.index_put((index[:, 0],), x, accumulate=True)),
            (F.grid_sample(image, grid, align_corners=False),),
            F.max_pool2d(image, 2, return_indices=True),
        )

    def on_integers(a):
        b = a.flip(0) + 1
        return (
            a & b,
            a | b,
            a ^ b,
            a & 1,
            a | 1,
            a ^ 1,
            ~a,
            a << b,
            a >> 1,
            torch.div(-a, b, rounding_mode="trunc"),
        )

    check(on_floats, torch.rand(4, 4), torch.randperm(4)[:, None], fallbacks=None)
    check(on_integers, torch.arange(5), fallbacks=None)
