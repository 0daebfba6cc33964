"""The stepper matches the stock ExecuTorch runtime, on files that call only kernels."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randint, randn
from torch.utils import _pytree as pytree

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.backend import Target, flatbuffer
from lowerdeck.errors import FormatError
from lowerdeck.hookspecs import hookimpl
from lowerdeck.pte import RUNTIME_KERNELS, describe, read_program, schema
from lowerdeck.pte.stepper import Stepper
from lowerdeck.testing import as_module, assert_close


class KernelsOnly:
    """A target without lowerings, so that everything falls back."""

    @hookimpl
    def register_targets(self):
        return [Target("kernels", "", "kernels-pte", "executorch", fallback=RUNTIME_KERNELS)]

    @hookimpl
    def register_serializers(self):
        from lowerdeck.pte import Delegate, pte_serializer

        return [pte_serializer("kernels-pte", Delegate("None", print, 0))]


@pytest.fixture(autouse=True)
def _kernels_target():
    torch.manual_seed(0)
    name = plugins.manager().register(KernelsOnly())
    yield
    plugins.manager().unregister(name=name)


@pytest.fixture
def saved(tmp_path):
    def save(model, *inputs, target="kernels", **options):
        path = tmp_path / "model.pte"
        ld.compile(as_module(model), inputs, target=target, **options).save(path)
        return path

    return save


def assert_same_as_stock(path, *calls, tolerance=1e-5):
    ours, stock = Stepper(path, {}), plugins.find_runner(plugins.find_target("xnnpack")).open(path)
    for call in calls:
        mine, theirs = (pytree.tree_map_only(torch.Tensor, torch.clone, list(call)) for _ in "ab")
        results, expected = ours.run(mine), stock.run(theirs)
        assert_close((results, mine), (expected, theirs), tolerance)
        for result, other in zip(results, expected, strict=True):
            assert not torch.is_tensor(result) or result.dim_order() == other.dim_order()
    return describe(path).details["kernel_calls"]


def test_kernels_on_floats(saved):
    def model(x, index):
        unary = (
            torch.abs, torch.neg, torch.sqrt, torch.rsqrt, torch.exp, torch.log, torch.sin,
            torch.cos, torch.tanh, torch.sigmoid, torch.erf, torch.floor, torch.ceil, torch.round,
            torch.acos, torch.asin, torch.asinh, torch.atan, torch.atanh, torch.cosh, torch.sinh,
            torch.tan, torch.expm1, torch.log1p, torch.isinf, torch.isnan, torch.sign, torch.prod,
            F.gelu, F.elu, F.leaky_relu, F.pdist,
        )  # fmt: skip
        binary = (
            torch.add, torch.sub, torch.mul, torch.div, torch.pow, torch.minimum, torch.maximum,
            torch.eq, torch.ne, torch.lt, torch.le, torch.remainder, torch.floor_divide,
            torch.atan2, torch.fmod, torch.cdist, torch.matmul,
        )  # fmt: skip
        y, image, mask = x.t() + 1, x[None, None], x > 0.5
        return (
            [function(x) for function in unary],
            [function(x, y) for function in binary],
            (torch.acosh(y), x.fmod(0.3), x.prod(1), x.clamp(0, 0.5), x.long(), x.topk(2)),
            (x.sum(0), x.mean(1), x.amax(0), x.amin(0), x.argmax(1), x.argmin(1), x.cumsum(1)),
            (x.softmax(1), x.log_softmax(1), x[1:, ::2], x.expand(2, 4, 4), F.pad(x, (1, 0))),
            (torch.where(mask, x, y), ~mask, mask & mask.t(), mask | mask.t(), torch.cat([x, y])),
            (x.scatter(1, index, x), x.scatter(0, index, 2.0), x.scatter_add(1, index, x)),
            (x.masked_scatter(mask, x), x.index_put((index[:, 0],), x, accumulate=True)),
            (x.gather(1, index), x[index], x[:, index], x.view(2, 4, 2)[index % 2, :, index // 2]),
            F.grid_sample(image, torch.stack([x, x.t()], -1)[None], align_corners=False),
            F.max_pool2d(image, 2, return_indices=True),
        )

    inputs = torch.rand(4, 4), torch.randperm(4)[:, None]
    assert len(assert_same_as_stock(saved(model, *inputs), inputs)) >= 75


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_kernels_on_integers(saved, dtype):
    def model(a, b):
        return (
            (a - b, a * b, a // b, a % b, a / b, a.abs(), a.clamp(2, 9), a.maximum(b), a @ b.t()),
            (a & b, a | b, a ^ b, a & 1, a | 1, a ^ 1, ~a, a << b, a >> b, a << 1, a >> 1),
            (a.sum(0), a.amax(1), a.argmin(1), a.cumsum(1), F.pad(a, (1, 0), value=3), a.sin()),
            (torch.div(a, b, rounding_mode="trunc"), F.max_pool2d(a[None, None], 2), a.bool()),
        )

    low = 0 if dtype == torch.uint8 else -11
    inputs = randint(low, 11, (3, 4), dtype=dtype), randint(1, 4, (3, 4), dtype=dtype)
    assert_same_as_stock(saved(model, *inputs), inputs)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 1e-2)], ids=str
)
def test_layers_with_channels_last_io(saved, dtype, tolerance):
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.MaxPool2d(2),
        nn.AvgPool2d(3, 1, 1),
        nn.Upsample(size=5, mode="bilinear"),
        nn.LayerNorm(5),
        nn.Linear(5, 3),
        nn.ConvTranspose2d(4, 4, 3, 2, 1, 1, groups=2),
    ).to(dtype, memory_format=torch.channels_last)
    x = randn(1, 2, 6, 6, dtype=dtype).to(memory_format=torch.channels_last)
    path = saved(model, x)
    assert describe(path).inputs[0].channels_last
    assert describe(path).outputs[0].channels_last
    assert_same_as_stock(path, [x], [x.contiguous()], tolerance=tolerance)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", randn(4, 3))
        self.register_buffer("total", randn(3))

    def forward(self, x, position, counter, scale: int):
        old = self.total.clone()
        self.rows[position] = x
        self.total.add_(self.rows.sum(0))
        counter.add_(scale)
        return old, self.total * scale, scale


def test_state_and_an_input_that_the_model_writes(saved):
    calls = [(randn(1, 3), torch.tensor([n]), torch.full((2,), n), 2) for n in range(3)]
    kernels = assert_same_as_stock(saved(Cache(), *calls[0]), *calls)
    assert "aten::index_put_" in kernels


def test_dynamic_shapes(saved):
    def model(x):
        rows = x.shape[0]
        return x.reshape(-1).cumsum(0), x[: (rows + 1) // 2] * rows, torch.arange(rows), rows - 1

    shapes = (({0: torch.export.Dim.DYNAMIC(max=9)},),)
    path = saved(model, randn(5, 2), dynamic_shapes=shapes)
    assert "executorch_prim::et_view.default" in assert_same_as_stock(
        path, [randn(9, 2)], [randn(4, 2)], [randn(7, 2)]
    )
    with pytest.raises(
        ld.LowerdeckError, match=r"input 0: a tensor of shape \[10, 2\] does not fit"
    ):
        Stepper(path, {}).run([randn(10, 2)])


def test_sizes_that_depend_on_data(saved):
    def model(x):
        rows = x[x[:, 0] > 0]
        return rows.softmax(0), rows.sum(0), x[: (x > 0).sum().item()], x[:, 0].nonzero()

    calls = [[x] for x in (randn(5, 2), -torch.rand(5, 2), torch.rand(5, 2), torch.eye(5, 2))]
    assert "aten::nonzero.out" in assert_same_as_stock(saved(model, randn(5, 2)), *calls)


def test_a_delegate_is_loaded_once_and_called_on_planned_memory(saved):
    path, counts = saved(lambda x: x.relu().cumsum(0), randn(3), target="xnnpack"), Counter()

    def load(data):
        counts["loads"] += 1
        assert bytes(data.payload) in path.read_bytes()
        return lambda tensors: tensors[1].copy_(2 * tensors[0])

    stepper = Stepper(path, {"XnnpackBackend": load})
    for x in randn(2, 3):
        assert_close(stepper.run([x]), [2 * x.cumsum(0)])
    assert counts["loads"] == 1
    with pytest.raises(ld.LowerdeckError, match="it calls XnnpackBackend"):
        Stepper(path, {})


def rewrite(path, change):
    """Change the method of a file that needs nothing from its segments."""
    program = read_program(path)
    (method,) = program["methods"]
    change(
        method,
        [fields for kind, fields in (v["value"] for v in method["values"]) if kind == "tensor"],
    )

    def without_absent_fields(value):
        if isinstance(value, dict):
            return {k: without_absent_fields(v) for k, v in value.items() if v is not None}
        is_sequence = isinstance(value, list | tuple)
        return type(value)(map(without_absent_fields, value)) if is_sequence else value

    fields = without_absent_fields({"methods": [method]})
    path.write_bytes(flatbuffer.write(schema.PROGRAM, fields, schema.IDENTIFIER))


def chain(x):
    return x.sin().cos().exp() * x


def test_a_buffer_that_is_reused_too_early_changes_the_result(saved):
    def put_the_cosine_on_the_input(method, tensors):
        tensors[2]["allocation"] = tensors[0]["allocation"]

    x = randn(16)
    path = saved(chain, x)
    rewrite(path, put_the_cosine_on_the_input)
    cosine = x.sin().cos()
    assert_close(Stepper(path, {}).run([x]), [cosine.exp() * cosine])


@pytest.mark.parametrize(
    ("change", "error", "reason"),
    [
        (
            lambda method, tensors: tensors[1].update(allocation=tensors[0]["allocation"]),
            ld.LowerdeckError,
            r"Instruction 0 \(aten::sin.out\) failed: its result overlaps",
        ),
        (
            lambda method, tensors: tensors[1].update(sizes=[15]),
            ld.LowerdeckError,
            r"shape \[16\] does not fit the file's \[15\]",
        ),
        (
            lambda method, tensors: method.update(arena_sizes=[0, 100]),
            FormatError,
            "reaches past the end of its arena",
        ),
        (
            lambda method, tensors: tensors[1].update(allocation=None, data_index=5),
            FormatError,
            "refer to entries that do not exist",
        ),
        (
            lambda method, tensors: method["operators"][0].update(name="mine::sin"),
            ld.LowerdeckError,
            "it calls mine::sin.out",
        ),
    ],
)
def test_a_faulty_file(saved, change, error, reason):
    path = saved(chain, randn(16))
    rewrite(path, change)
    with pytest.raises(error, match=reason):
        Stepper(path, {}).run([randn(16)])


def test_bad_inputs(saved):
    stepper = Stepper(saved(nn.Embedding(3, 2), torch.tensor([0])), {})
    for inputs, reason in (
        ([], "takes 1 inputs, not 0"),
        ([randn(1)], "must be a tensor of int64"),
        ([torch.tensor([3])], r"\(aten::embedding.out\) failed: index out of range"),
    ):
        with pytest.raises(ld.LowerdeckError, match=reason):
            stepper.run(inputs)
