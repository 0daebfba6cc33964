"""The samplers, which draw operands and attributes for each operator of the IR.

A draw need not be valid: the operator's type rule and reference semantics filter the draws.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from lowerdeck.ir import Op, Trait, ops
from lowerdeck.testing.drawing import Constant, Draw, Operand

Arguments = tuple[Sequence[Operand], dict[str, Any]]
Sampler = Callable[[Draw, Op], Arguments]

_SAMPLERS: dict[Op, Sampler] = {}
_ELEMENTWISE_ATTRIBUTES: dict[Op, Sequence[dict[str, Any]]] = {
    ops.gelu: [{"approximate": "none"}, {"approximate": "tanh"}],
    ops.elu: [{"alpha": 1.0}, {"alpha": 0.3}],
    ops.leaky_relu: [{"slope": 0.1}, {"slope": -1.5}],
    ops.clamp: [{"low": 0, "high": None}, {"low": -1, "high": 2}, {"low": None, "high": 1}],
    ops.cast: [{"dtype": each} for each in (torch.float32, torch.int32, torch.int64, torch.bool)],
}
# Only the integer rewrites and the quantizer make these operators, for operands in known ranges.
_INTERNAL = (ops.leading_zeros, ops.shift_left, ops.shift_right, ops.mul_shift, ops.fake_quantize)


def sampler_of(op: Op) -> Sampler | None:
    """Return an operator's sampler. Any elementwise operator or reduction has one by its trait."""
    if op in _INTERNAL or Trait.STORED in op.traits:
        return None
    by_trait = {Trait.ELEMENTWISE: _elementwise, Trait.REDUCTION: _reduction}
    return _SAMPLERS.get(op) or next((each for t, each in by_trait.items() if t in op.traits), None)


def _samples(*operators: Op) -> Callable[[Sampler], Sampler]:
    def register(sampler: Sampler) -> Sampler:
        _SAMPLERS.update(dict.fromkeys(operators, sampler))
        return sampler

    return register


def _elementwise(draw: Draw, op: Op) -> Arguments:
    shape = draw.shape()
    dtype = torch.bool if op.name.startswith("logical") else draw.dtype()
    dtype = torch.float32 if op is ops.prelu else dtype
    first = draw.tensor(shape, dtype)
    # Roots, logarithms and powers need positive operands.
    first = first.abs() if dtype != torch.bool and draw.random() < 0.4 else first
    others = [draw.operand(draw.broadcastable(shape), dtype) for _ in range(draw.randint(0, 1))]
    return [first, *others], draw.choice(_ELEMENTWISE_ATTRIBUTES.get(op, [{}]))


def _reduction(draw: Draw, op: Op) -> Arguments:
    x = draw.tensor(draw.shape(1), draw.dtype())
    count = draw.choice([1, draw.randint(1, x.dim())])
    return [x], {"axes": sorted(draw.sample(range(x.dim()), count))}


@_samples(ops.equal, ops.not_equal)
def _equality(draw: Draw, op: Op) -> Arguments:
    """Draw whole numbers, so that some are equal and none is nearly equal."""
    shape, dtype = draw.shape(), draw.dtype()
    x, y = (draw.tensor(each, torch.int32).to(dtype) for each in (shape, draw.broadcastable(shape)))
    return [x, Constant(y) if draw.random() < 0.5 else y], {}


@_samples(ops.floor_div, ops.remainder)
def _division(draw: Draw, op: Op) -> Arguments:
    """Draw a dividend and a divisor whose float quotient is never near a whole number."""
    shape, dtype = draw.shape(), draw.dtype()
    x, y = draw.tensor(shape, dtype), draw.tensor(draw.broadcastable(shape), dtype)
    x = 2 * x * y if dtype.is_floating_point else x
    return [x, Constant(y) if draw.random() < 0.4 else y], {}


@_samples(ops.where)
def _where(draw: Draw, op: Op) -> Arguments:
    shape, dtype = draw.shape(), draw.dtype()
    condition = draw.operand(draw.broadcastable(shape), torch.bool)
    return [
        condition,
        draw.tensor(shape, dtype),
        draw.operand(draw.broadcastable(shape), dtype),
    ], {}


@_samples(ops.cumsum)
def _along_an_axis(draw: Draw, op: Op) -> Arguments:
    x = draw.tensor(draw.shape(1), draw.dtype())
    return [x], {"axis": draw.randrange(x.dim())}


@_samples(ops.reshape, ops.transpose, ops.broadcast)
def _rearrangement(draw: Draw, op: Op) -> Arguments:
    shape = draw.shape(2)
    order = draw.sample(range(len(shape)), len(shape))
    if op is ops.broadcast:
        return [draw.tensor(draw.broadcastable(shape), draw.dtype())], {"shape": shape}
    merged = [shape[order[0]], math.prod(shape) // shape[order[0]]]
    attrs = {"order": order} if op is ops.transpose else {"shape": merged}
    return [draw.tensor(shape, draw.dtype())], attrs


@_samples(ops.slice)
def _slice(draw: Draw, op: Op) -> Arguments:
    shape = draw.shape(1)
    starts, steps = (
        [draw.randrange(n) // 2 for n in shape],
        [draw.mostly([1], [2, 3]) for _ in shape],
    )
    rooms = (len(range(*each)) for each in zip(starts, shape, steps, strict=True))
    sizes = [draw.randint((room + 1) // 2, room) for room in rooms]
    return [draw.tensor(shape, draw.dtype())], {"starts": starts, "sizes": sizes, "steps": steps}


@_samples(ops.concat)
def _concat(draw: Draw, op: Op) -> Arguments:
    shape, dtype = draw.shape(1), draw.dtype()
    axis = draw.randrange(len(shape))
    others = [
        draw.operand([*shape[:axis], draw.randint(1, 3), *shape[axis + 1 :]], dtype)
        for _ in range(draw.mostly([1, 2], [5, 11]))
    ]
    return [draw.tensor(shape, dtype), *others], {"axis": axis}


@_samples(ops.pad)
def _pad(draw: Draw, op: Op) -> Arguments:
    x = draw.tensor(draw.shape(1), draw.dtype())
    padding = [(draw.choice([0, 0, 1]), draw.choice([0, 0, 2])) for _ in x.shape]
    return [x], {"padding": padding, "value": draw.choice([0, 1])}


@_samples(ops.take, ops.put)
def _indexing(draw: Draw, op: Op) -> Arguments:
    shape, dtype = draw.shape(1), draw.dtype()
    axis, count = draw.randrange(len(shape)), draw.randint(1, 3)
    indices = draw.indices(count, shape[axis])
    if op is ops.take:
        return [draw.operand(shape, dtype), indices], {"axis": axis}
    values = draw.tensor([*shape[:axis], min(count, shape[axis]), *shape[axis + 1 :]], dtype)
    return [draw.tensor(shape, dtype), indices, values], {"axis": axis}


@_samples(ops.linear)
def _linear(draw: Draw, op: Op) -> Arguments:
    shape, outputs = draw.shape(1), draw.mostly([3, 8], [1, 70])
    # Weights that are quantized in blocks need a multiple of the block size.
    shape[-1] = 32 if draw.random() < 0.6 and math.prod(shape[:-1]) <= 100 else shape[-1]
    return [draw.tensor(shape), draw.weights(outputs, shape[-1]), draw.weights(outputs)], {}


@_samples(ops.matmul)
def _matmul(draw: Draw, op: Op) -> Arguments:
    shape, columns, is_transposed = draw.shape(2), draw.randint(1, 6), draw.random() < 0.5
    matrix = [columns, shape[-1]] if is_transposed else [shape[-1], columns]
    right = draw.operand([*draw.broadcastable(shape[:-2]), *matrix])
    return [draw.tensor(shape), right], {"transpose_b": is_transposed}


@_samples(ops.softmax, ops.log_softmax, ops.layer_norm, ops.rms_norm)
def _rows(draw: Draw, op: Op) -> Arguments:
    shape = draw.shape(1)
    parameters = [
        draw.weights(shape[-1]) for _ in range({ops.layer_norm: 2, ops.rms_norm: 1}.get(op, 0))
    ]
    return [draw.tensor(shape), *parameters], {"eps": 1e-5} if parameters else {}


@_samples(ops.attention)
def _attention(draw: Draw, op: Op) -> Arguments:
    batch, groups, rows, columns = (draw.randint(1, most) for most in (2, 2, 5, 6))
    query = draw.tensor([batch, groups * draw.choice([1, 2]), rows, 4])
    key, value = (draw.tensor([batch, groups, columns, 4]) for _ in range(2))
    kind = draw.choice([None, "causal", torch.bool, torch.float32])
    mask = [draw.operand([1, 1, rows, columns], kind)] if isinstance(kind, torch.dtype) else []
    return [query, key, value, *mask], {"scale": 0.3, "causal": kind == "causal"}


def _geometry(draw: Draw, axes: int) -> tuple[list[int], list[int], dict[str, Any]]:
    """Draw an image's size, a window's size, and the window's stride, padding and dilation."""
    window = [draw.mostly([1, 2, 3], [5, 9]) for _ in range(axes)]
    stride = [draw.mostly([1, 1, 2], [3, 4]) for _ in range(axes)]
    dilation = [draw.mostly([1], [2, 3]) for _ in range(axes)]
    padding = [(draw.randint(0, size // 2), draw.randint(0, size // 2)) for size in window]
    space = [(k - 1) * d + draw.randint(1, 7) for k, d in zip(window, dilation, strict=True)]
    return space, window, {"stride": stride, "padding": padding, "dilation": dilation}


@_samples(ops.conv, ops.conv_transpose)
def _convolution(draw: Draw, op: Op) -> Arguments:
    space, window, attrs = _geometry(draw, draw.mostly([2, 2, 1], [3]))
    groups = draw.choice([1, 1, 2, 4])
    depth, outputs = draw.choice([1, 1, 3]), groups * draw.choice([1, 2, 3])
    x = draw.tensor([draw.mostly([1], [2]), *space, groups * depth])
    filters = draw.weights(outputs, *window, depth)
    return [x, filters, draw.weights(outputs)], attrs | {"groups": groups}


@_samples(ops.max_pool, ops.avg_pool)
def _pool(draw: Draw, op: Op) -> Arguments:
    space, window, attrs = _geometry(draw, 2)
    if op is ops.avg_pool:
        del attrs["dilation"]
    x = draw.tensor([draw.mostly([1], [2]), *space, draw.randint(1, 5)])
    return [x], attrs | {"window": window}


@_samples(ops.resize_bilinear)
def _resize(draw: Draw, op: Op) -> Arguments:
    space = [draw.randint(1, 6) for _ in range(2)]
    size = [draw.choice([2 * each, draw.randint(1, 11)]) for each in space]
    x = draw.tensor([draw.mostly([1], [2]), *space, 3])
    return [x], {"size": size, "align_corners": draw.random() < 0.5}


@_samples(ops.lstm, ops.gru, ops.rnn)
def _recurrent(draw: Draw, op: Op) -> Arguments:
    steps, batch, inputs, width = (draw.randint(1, most) for most in (3, 2, 5, 6))
    gates = width * {ops.lstm: 4, ops.gru: 3, ops.rnn: 1}[op]
    carried = [draw.tensor([batch, width]) / 3 for _ in range(2 if op is ops.lstm else 1)]
    biases = [Constant(draw.tensor([gates]) / 3) for _ in range(1 if op is ops.lstm else 2)]
    weights = draw.weights(gates, inputs), draw.weights(gates, width)
    attrs = {"reverse": draw.seldom()} | ({"relu": draw.random() < 0.5} if op is ops.rnn else {})
    return [draw.tensor([steps, batch, inputs]), *carried, *weights, *biases], attrs
