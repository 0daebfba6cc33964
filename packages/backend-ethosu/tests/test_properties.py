"""Random operators on random shapes: Vela takes what the rules accept, and gets it right.

Each seed is a model of several independent operators, since exporting costs more than they do.
"""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import lowerdeck as ld
from lowerdeck.testing import as_module, assert_close
from lowerdeck_ethosu.npus import NPUS
from tests.ethosu_reference import beside_reference_model

OPERATORS_PER_MODEL = 5
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 13, 16, 17, 32, 40]
PAST_LIMITS = [129, 300, 1000, 20_000, 70_000]
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]


def shape_of(pick, rank=None, most=20_000):
    """Draw a shape, which sometimes has one very long axis."""
    shape = [pick.choice(SIZES) for _ in range(rank or pick.randint(1, 6))]
    if pick.random() < 0.15:
        shape = [min(size, 2) for size in shape]
        shape[pick.randrange(len(shape))] = pick.choice(PAST_LIMITS)
        most = 150_000
    while math.prod(shape) > most:
        shape[pick.randrange(len(shape))] //= 2
        shape = [size or 1 for size in shape]
    return shape


def data(pick, shape, dtype=None):
    dtype = dtype or pick.choice([torch.float32] * 4 + INTEGERS)
    if dtype == torch.float32:
        return torch.randn(shape) + pick.choice([0, 0, 1])
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    limits = torch.iinfo(dtype)
    return torch.randint(max(limits.min, -40_000), min(limits.max, 40_000) + 1, shape, dtype=dtype)


def image(pick, channels=None):
    batch, depth = pick.choice([1, 1, 1, 2]), channels or pick.choice([1, 3, 4, 8, 17, 48])
    sizes = [pick.choice([1, 4, 7, 12, 16, 25, 33]) for _ in range(2)]
    if pick.random() < 0.15:
        sizes = pick.sample([pick.choice([1, 3]), pick.choice([300, 1000])], 2)
    x = torch.randn(batch, depth, *sizes)
    return x.to(memory_format=torch.channels_last) if pick.random() < 0.5 else x


def window_of(pick, x):
    return [min(pick.choice([1, 2, 3, 3, 4, 5, 9, 16, 70, 300]), size) for size in x.shape[2:]]


def pair(pick, *choices):
    return [pick.choice(choices)] * 2 if pick.random() < 0.5 else pick.choices(choices, k=2)


def convolution(pick):
    x = image(pick)
    depth, window = x.shape[1], window_of(pick, x)
    groups = pick.choice([1, 1, depth, math.gcd(depth, 2)])
    outputs = groups * pick.choice([1, 1, 2] if groups > 2 else [1, 5, 16, 24])
    weight, bias = torch.randn(outputs, depth // groups, *window), torch.randn(outputs)
    stride, dilation = pair(pick, 1, 1, 2, 2, 3, 4, 7), pair(pick, 1, 1, 1, 2, 3, 5)
    padding = [
        max(pick.choice([0, 1, taps // 2, 3]), ((taps - 1) * step + 2 - size) // 2)
        for taps, step, size in zip(window, dilation, x.shape[2:], strict=True)
    ]
    finish = pick.choice([torch.clone, F.relu, F.relu6, F.hardswish])
    return lambda x: finish(F.conv2d(x, weight, bias, stride, padding, dilation, groups)), [x]


def transposed_convolution(pick):
    x, window, stride = image(pick), pair(pick, 1, 2, 3, 4, 5), pair(pick, 1, 2, 2, 3, 4)
    weight = torch.randn(x.shape[1], pick.choice([1, 4, 17]), *window)
    padding = [pick.randint(0, (taps - 1) // 2) for taps in window]
    extra = [pick.randrange(step) for step in stride]
    bias = torch.randn(weight.shape[1])
    return lambda x: F.conv_transpose2d(x, weight, bias, stride, padding, extra), [x]


def pool(pick):
    x = image(pick)
    window = window_of(pick, x)
    stride = pick.choice([window, pair(pick, 1, 2, 3, 4, 6)])
    padding = [pick.choice([0, 0, taps // 2]) for taps in window]
    ceil, counts = pick.random() < 0.3, pick.random() < 0.5
    if pick.random() < 0.5:
        return lambda x: F.max_pool2d(x, window, stride, padding, ceil_mode=ceil), [x]
    return lambda x: F.avg_pool2d(x, window, stride, padding, ceil, counts), [x]


def resize(pick):
    x = image(pick, pick.choice([1, 3, 16]))
    size = [max(int(old * pick.choice([0.5, 1, 1.7, 2, 2, 3])), 1) for old in x.shape[2:]]
    mode = pick.choice(["nearest", "bilinear"])
    corners = pick.random() < 0.5 if mode == "bilinear" else None
    return lambda x: F.interpolate(x, size, mode=mode, align_corners=corners), [x]


def product(pick):
    shape = shape_of(pick, pick.randint(2, 4), most=4000)
    x, columns = torch.randn(shape), pick.choice([1, 3, 16, 33])
    if pick.random() < 0.5:
        weight = torch.randn(columns, shape[-1])
        return lambda x: F.linear(x, weight), [x]
    x = x[(slice(5),) * (x.dim() - 2)].contiguous()
    return torch.matmul, [x, torch.randn(*x.shape[:-2], shape[-1], columns)]


def operands(pick, dtype=None):
    shape = shape_of(pick)
    x = data(pick, [pick.choice([size] * 5 + [1]) for size in shape], dtype)
    return [x, data(pick, [pick.choice([size, size, 1]) for size in shape], x.dtype)]


def arithmetic(pick):
    x, y = operands(pick)
    functions = [torch.add, torch.sub, torch.maximum, torch.minimum]
    functions += [lambda x, y: x + x, lambda x, y: (x - y).abs(), lambda x, y: -x.clamp(3, 90)]
    if x.dtype == torch.float32:
        functions += [torch.mul, lambda x, y: x / (y.abs() + 1), lambda x, y: x * y.sigmoid()]
    elif x.dtype != torch.int64:
        functions += [torch.mul, lambda x, y: x // 4 + y]
    function = pick.choice(functions)
    return (function, [x, y]) if pick.random() < 0.7 else (lambda x: function(x, y), [x])


def logic(pick):
    x, y = operands(pick, pick.choice(INTEGERS))
    compare = pick.choice([torch.lt, torch.le, torch.eq, torch.ne, torch.gt])
    axis, floats = pick.randrange(x.dim()), torch.randn(x.shape)
    function = pick.choice(
        [
            lambda x, y, floats: compare(x, y),
            lambda x, y, floats: torch.where(compare(x, y), x, y),
            lambda x, y, floats: torch.where(compare(x, y), floats, floats + 1),
            lambda x, y, floats: (compare(x, y) & (x > 5)) | ~(y < 9),
            lambda x, y, floats: (compare(x, y).any(axis), compare(x, y).all(axis)),
            lambda x, y, floats: compare(x, y) * floats,
        ]
    )
    return function, [x, y, floats]


def cast(pick):
    source, result = pick.sample([*INTEGERS, torch.bool], 2)
    return lambda x: x.to(result), [data(pick, shape_of(pick), source)]


def reduction(pick):
    x = data(pick, shape_of(pick))
    axes = pick.sample(range(x.dim()), pick.randint(1, min(x.dim(), 3)))
    functions = [lambda x: x.amax(axes), lambda x: x.amin(axes)]
    if x.dtype == torch.float32:
        functions += [lambda x: x.mean(axes), lambda x: x.sum(axes)] * 2
    else:
        functions += [lambda x: x.max(axes[0]), lambda x: x.min(axes[0]), lambda x: x.argmax()]
    return pick.choice(functions), [x]


def norm(pick):
    rows = shape_of(pick, pick.randint(1, 3), 1000)
    x = torch.randn([*rows, pick.choice([5, 16, 50, 197] if math.prod(rows) <= 1000 else [5])])
    axis, gain = pick.choice([-1, -1, pick.randrange(x.dim())]), torch.rand(x.shape[-1]) + 0.5
    functions = [
        lambda x: x.softmax(axis),
        lambda x: x.log_softmax(axis),
        lambda x: F.layer_norm(x, gain.shape, gain, gain),
        lambda x: F.rms_norm(x, gain.shape, gain),
    ]
    return pick.choice(functions), [x]


def movement(pick):
    x, steps = data(pick, shape_of(pick)), []
    y = x
    for _ in range(pick.randint(1, 3)):
        steps.append(one_move(pick, y))
        y = steps[-1](y)

    def function(x):
        for step in steps:
            x = step(x)
        return x

    return function, [x]


def one_move(pick, x):
    axis, order = pick.randrange(x.dim()), pick.sample(range(x.dim()), x.dim())
    size = x.shape[axis]
    start, step = pick.randrange(size), pick.choice([1, 1, 2, 3])
    sides = [pick.randint(0, 2) for _ in range(2 * pick.randint(1, min(x.dim(), 3)))]
    places = torch.randint(size, (pick.choice([1, 3, 40 if x.numel() < 5000 else 2]),))
    return pick.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.permute(order),
            lambda x: x[(slice(None),) * axis + (slice(start, None, step),)],
            lambda x: torch.cat([x, x.narrow(axis, start, 1), x], axis),
            lambda x: F.pad(x, sides, value=1),
            lambda x: x.flatten(axis),
            lambda x: x.repeat_interleave(2, axis),
            lambda x: x.index_select(axis, places),
        ]
    )


def lookup(pick):
    x = data(pick, shape_of(pick, pick.randint(1, 4)))
    axis = pick.randrange(x.dim())
    places = torch.randperm(x.shape[axis])[: pick.choice([1, 2, 9])]
    if pick.random() < 0.5:
        return lambda x, places: x.index_select(axis, places), [x, places]
    values = x.index_select(axis, places).flip(0).contiguous()
    return lambda x, places, values: x.index_copy(axis, places, values), [x, places, values]


KINDS = [convolution, convolution, transposed_convolution, pool, resize, product, arithmetic]
KINDS += [logic, cast, reduction, reduction, norm, movement, movement, lookup]


def check_seed(seed, only=None):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    family = pick.choice(["u55", "u55", "u65", "u85", "u85"])
    target = pick.choice([name for name, npu in NPUS.items() if npu.family == family])
    scheme = pick.choice(["int8", "int8", "int16x8"])
    parts = [kind(pick) for kind in pick.choices(KINDS, k=OPERATORS_PER_MODEL)]
    parts = parts if only is None else [parts[only]]

    def model(*groups):
        return [function(*group) for (function, _), group in zip(parts, groups, strict=True)]

    inputs = tuple(group for _, group in parts)
    quantize = ld.Quantize(scheme, [inputs], ranges="minmax")
    optimize = pick.choice(["speed", "size"])
    with beside_reference_model() as compared:
        program = ld.compile(as_module(model), inputs, target, quantize=quantize, optimize=optimize)
        assert_close(program.run(*inputs), model(*inputs), 0.2)
    assert len(compared) == program.report.delegate_calls
    return program


@pytest.mark.parametrize("seed", range(24))
def test_random_operators(seed):
    report = check_seed(seed).report
    lookups = {"index_select", "index_copy"} if "u85" not in report.target else set()
    assert {entry.op for entry in report.fallbacks} <= lookups
