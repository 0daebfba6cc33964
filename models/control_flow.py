"""Small models with branches and loops. `MODELS[name]()` gives a model and some calls of it.

PyTorch's own eager operators compile their functions on each call, which is slow. The `cond`,
`while_loop`, `scan` and `map_rows` here are those operators under export, and else plain Python.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn, randn, tensor
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan as torch_scan
from torch.export import Dim
from torch.utils import _pytree as pytree

Function = Callable[..., Any]


def cond(predicate: Any, if_true: Function, if_false: Function, operands: tuple[Any, ...]) -> Any:
    if torch.compiler.is_exporting():
        return torch.cond(predicate, if_true, if_false, operands)
    return (if_true if predicate else if_false)(*operands)


def while_loop(goes_on: Function, step: Function, carried: tuple[Any, ...]) -> Any:
    if torch.compiler.is_exporting():
        return torch.while_loop(goes_on, step, carried)
    while goes_on(*carried):
        carried = step(*carried)
    return carried


def scan(step: Function, carried: Any, xs: Any, reverse: bool = False) -> Any:
    if torch.compiler.is_exporting():
        return torch_scan(step, carried, xs, reverse=reverse)
    count, rows = len(pytree.tree_leaves(xs)[0]), {}
    for index in reversed(range(count)) if reverse else range(count):
        carried, rows[index] = step(carried, pytree.tree_map(lambda x, i=index: x[i], xs))
    return carried, pytree.tree_map(lambda *ys: torch.stack(ys), *map(rows.get, range(count)))


def map_rows(function: Function, xs: Any, *others: Any) -> Any:
    if torch.compiler.is_exporting():
        return torch_map(function, xs, *others)
    return scan(lambda none, row: (none, function(row, *others)), (), xs)[1]


class Layers(nn.Module):
    """Two layers, a table and some state, for a function `forward(self, ...)` to use."""

    def __init__(self, forward: Function, width: int = 8) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)
        self.table = nn.Embedding(10, width)
        self.total, self.other = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))
        self.cache = nn.Buffer(torch.zeros(10, width))
        self.function = forward

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self, *inputs)


@dataclass
class Example:
    """A model, and calls that take each of its paths. State carries over from call to call."""

    model: nn.Module
    calls: Sequence[tuple[Tensor, ...]]
    dynamic_shapes: Any = None


MODELS: dict[str, Callable[[], Example]] = {}


def _model(
    make_calls: Callable[[], Sequence[tuple[Tensor, ...]]], dynamic_shapes: Any = None
) -> Callable[[Function], Function]:
    def register(forward: Function) -> Function:
        def build() -> Example:
            torch.manual_seed(0)
            model = Layers(forward).eval().requires_grad_(False)
            return Example(model, make_calls(), dynamic_shapes and (dynamic_shapes,))

        MODELS[forward.__name__] = build
        return forward

    return register


def _signed(*shape: int) -> list[tuple[Tensor, ...]]:
    """Return calls whose first two elements have every pair of signs, and are far from zero."""
    calls: list[tuple[Tensor, ...]] = []
    for signs in [(1, 1), (-1, 1), (1, -1), (-1, -1), (1, 1), (-1, -1)]:
        x = randn(shape)
        x.view(-1)[:2] = tensor(signs)
        calls.append((x,))
    return calls


def _with_integers(*numbers: int) -> Callable[[], list[tuple[Tensor, ...]]]:
    return lambda: [(randn(2, 8), tensor([number])) for number in numbers]


def _of_lengths(*lengths: int) -> Callable[[], list[tuple[Tensor, ...]]]:
    return lambda: [(randn(length, 8),) for length in lengths]


_ROWS = functools.partial(_signed, 2, 8)
_STEPS = functools.partial(_signed, 5, 8)
_ANY_LENGTH = ({0: Dim("length", max=40)},)


@_model(_ROWS)
def nested_branches(self: Layers, x: Tensor) -> Any:
    shift = x.tanh()

    def inner(x: Tensor) -> Any:
        return cond(x[0, 1] > 0, lambda x: self.first(x) + shift, lambda x: x * 0.5, (x,))

    return cond(x[0, 0] > 0, inner, lambda x: self.second(x).relu(), (x,))


@_model(_ROWS)
def weights_inside_and_outside(self: Layers, x: Tensor) -> Any:
    def twice(y: Tensor) -> Any:
        return {"y": self.first(y), "most": y.amax(1)}

    def never(y: Tensor) -> Any:
        return {"y": y.clone(), "most": self.first(-y).amax(1)}

    results = cond(x[0, 0] > 0, twice, never, (self.first(x),))
    return self.first(results["y"]), results["most"]


@_model(_with_integers(3, 12, 0, -4, 9))
def guarded_lookup(self: Layers, x: Tensor, index: Tensor) -> Any:
    def known(x: Tensor, index: Tensor) -> Any:
        torch._assert_async((index < 10).all(), "unknown id")
        return x + self.table(index)

    return cond(((index >= 0) & (index < 10)).all(), known, lambda x, _: -x, (x, index))


@_model(_with_integers(0, 1, 2, 0, 7, 3))
def state_written_in_a_branch(self: Layers, x: Tensor, position: Tensor) -> Any:
    def restart(x: Tensor, position: Tensor) -> Tensor:
        self.total.copy_(self.first(x).sum(0))
        return x.new_zeros(())

    def append(x: Tensor, position: Tensor) -> Tensor:
        self.cache.index_copy_(0, position, self.second(x[:1]))
        return x.new_zeros(())

    cond(position[0] == 0, restart, append, (x, position))
    return x + self.total + self.cache.sum(0)


@_model(_ROWS)
def states_swapped_in_a_branch(self: Layers, x: Tensor) -> Any:
    def swap(x: Tensor) -> Tensor:
        kept = self.total.clone()
        self.total.copy_(self.other)
        self.other.copy_(kept)
        return x + kept

    return cond(x[0, 0] > 0, swap, lambda x: x * self.other, (x,)) - self.total


@_model(_of_lengths(5, 2, 9, 40, 4), _ANY_LENGTH)
def predicate_on_a_size(self: Layers, x: Tensor) -> Any:
    def short(x: Tensor) -> Any:
        return x + self.table(torch.arange(x.shape[0]))

    return self.second(cond(x.shape[0] <= 8, short, lambda x: self.first(x) / x.shape[0], (x,)))


@_model(_STEPS)
def branches_of_different_shapes(self: Layers, x: Tensor) -> Any:
    rows = cond(x[0, 0] > 0, lambda x: self.first(x[:2]), lambda x: x * 2, (x,))
    return self.second(rows).tanh()


@_model(_with_integers(3, 0, 1, 6, -2))
def steps_from_an_input(self: Layers, x: Tensor, count: Tensor) -> Any:
    def step(done: Tensor, h: Tensor) -> Any:
        return done + 1, (self.first(h) + x).tanh()

    return while_loop(lambda done, h: done < count[0], step, (tensor(0), x.clone()))


@_model(_STEPS)
def integer_counter(self: Layers, x: Tensor) -> Any:
    def step(index: int, h: Tensor) -> Any:
        return index + 1, (self.first(h) + x.select(0, index)).tanh()

    return while_loop(lambda index, h: index < 5, step, (0, torch.zeros(8)))[1]


@_model(_with_integers(3, 0, 4, 1))
def swapped_carries(self: Layers, x: Tensor, count: Tensor) -> Any:
    def step(left: Tensor, pair: Any, same: Tensor) -> Any:
        return left - 1, {"a": pair["b"].clone(), "b": pair["a"] * 0.5 + same}, same.clone()

    start = count.clone(), {"a": x.clone(), "b": self.first(x)}, x.cos()
    _, pair, same = while_loop(lambda left, *_: (left > 0).all(), step, start)
    return pair["a"], pair["b"] + same + x


@_model(_with_integers(4, 0, 7, 2))
def state_written_in_a_loop(self: Layers, x: Tensor, count: Tensor) -> Any:
    def step(position: Tensor, h: Tensor) -> Any:
        self.cache.index_copy_(0, position, h)
        self.total.mul_(0.5).add_(h[0])
        return position + 1, self.first(h).tanh()

    while_loop(lambda position, h: (position < count).all(), step, (tensor([0]), x[:1].clone()))
    return self.cache + self.total


@_model(_STEPS)
def branch_in_a_loop(self: Layers, x: Tensor) -> Any:
    def step(h: Tensor, rows: Any) -> Any:
        row, is_valid = rows
        h = cond(is_valid, lambda h: self.first(h + row), lambda h: h * 0.5, (h,))
        return h.tanh(), h.sum()

    return scan(step, torch.zeros(8), (x, tensor([True, False, True, True, False])))


@_model(_STEPS)
def loop_in_a_branch(self: Layers, x: Tensor) -> Any:
    def smooth(x: Tensor) -> Any:
        def step(h: Tensor, row: Tensor) -> Any:
            h = (self.first(h) + row).tanh()
            return h, h.clone()

        return scan(step, torch.zeros(8), x)[1]

    return cond(x[0, 0] > 0, smooth, lambda x: self.second(x), (x,))


def _two_carries_and_two_sequences(self: Layers, x: Tensor, reverse: bool) -> Any:
    def step(carried: Any, rows: Any) -> Any:
        (h, last), (gate, value) = carried, rows
        new = gate * h + (1 - gate) * self.second(value).tanh()
        return (new, h.clone()), {"h": new.clone(), "sum": last + value}

    return scan(step, (torch.zeros(8), torch.ones(8)), (self.first(x).sigmoid(), x), reverse)


@_model(_of_lengths(37, 37))
def long_reverse_scan(self: Layers, x: Tensor) -> Any:
    return _two_carries_and_two_sequences(self, x, reverse=True)


@_model(_of_lengths(5, 2, 16, 40, 33), _ANY_LENGTH)
def scan_of_any_length(self: Layers, x: Tensor) -> Any:
    return [_two_carries_and_two_sequences(self, x, reverse) for reverse in (False, True)]


@_model(_of_lengths(5, 2, 40, 3), _ANY_LENGTH)
def scan_over_rows_of_any_size(self: Layers, x: Tensor) -> Any:
    def step(h: Tensor, rows: Tensor) -> Any:
        return self.first(h).tanh() + rows, h * rows

    return scan(step, x.clone(), torch.stack([x, -x, x.sin()]), reverse=True)


@_model(functools.partial(_signed, 3, 2, 8))
def map_in_a_map(self: Layers, x: Tensor) -> Any:
    def each_matrix(matrix: Tensor, mean: Tensor) -> Any:
        return map_rows(lambda row: self.first(row - mean).relu(), matrix), matrix.amax()

    return map_rows(each_matrix, x, x.mean((0, 1)))
