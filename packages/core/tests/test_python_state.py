"""State in Python attributes persists across calls of the program, or compiling is refused."""

import copy
import itertools
import pickle
import random
import types
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.export import Dim
from torch.fx import _symbolic_trace

import lowerdeck as ld
from lowerdeck.frontend.methods import to_sources
from lowerdeck.frontend.python_state.find_phases import MAX_PHASES
from lowerdeck.ir import ops, run_graph
from lowerdeck.testing import assert_close

pytestmark = pytest.mark.usefixtures("interpreter")


class Stateful(nn.Module):
    """A module with the given attributes, whose `forward` calls `step`."""

    def __init__(self, step, **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def starts_with(**attributes):
    """Return a decorator that turns a `step` function into a parameter that builds its model."""
    return lambda step: pytest.param(
        lambda: Stateful(step, **copy.deepcopy(attributes)).eval(), id=step.__name__
    )


def zeros():
    return torch.zeros(1, 3)


@starts_with(gru=nn.GRU(3, 3), h=None)
def none_as_first_hidden_state(self, x):
    y, self.h = self.gru(x, self.h)
    return y


@starts_with(lstm=nn.LSTM(3, 3, 2), memory=None)
def none_then_a_tuple(self, x):
    y, self.memory = self.lstm(x, self.memory)
    return y


@starts_with(cell=nn.LSTMCell(3, 3), memory=(zeros(),) * 2)
def tuple_of_one_tensor_twice(self, x):
    self.memory = self.cell(x, self.memory)
    return self.memory[0]


@starts_with(head=nn.Linear(3, 3))
def attribute_made_by_the_first_call(self, x):
    self.mean = 0.9 * self.mean + 0.1 * x if hasattr(self, "mean") else x
    return self.head(self.mean)


@starts_with(total=None)
def none_then_written_in_place(self, x):
    if self.total is None:
        self.total = torch.ones_like(x)
    self.total += x
    return self.total * 2


@starts_with(taps=[zeros()] * 3)
def delay_line(self, x):
    self.taps.append(x)
    return self.taps.pop(0)


@starts_with(window=deque(maxlen=3))
def window_that_fills(self, x):
    self.window.append(x)
    return torch.stack(list(self.window)).mean(0)


@starts_with(ring=[zeros(), zeros(), zeros()], head=0)
def ring_in_a_list(self, x):
    self.ring[self.head] = x
    self.head = (self.head + 1) % 3
    return self.ring[self.head] - x


@starts_with(ring=nn.Buffer(torch.zeros(20, 3)), head=17)
def ring_in_a_buffer(self, x):
    self.ring[self.head] = x[0]
    self.head = (self.head + 1) % 20
    return self.ring * 1


@starts_with(table=nn.Embedding(32, 3), position=0)
def counter(self, x):
    self.position += 1
    return x + self.table.weight[self.position]


@starts_with(total=0, count=0)
def running_mean(self, x):
    self.total, self.count = self.total + x, self.count + 1
    return self.total / self.count


@starts_with(gain=1.0)
def decaying_float(self, x):
    self.gain *= 0.5
    return x * self.gain


@starts_with(level=0.0)
def float_from_a_tensor(self, x):
    y, self.level = x - self.level, x.mean().item()
    return y


@starts_with(is_odd=False)
def toggle(self, x):
    self.is_odd = not self.is_odd
    return x.tanh() if self.is_odd else -x


@starts_with(calls=0)
def warm_up(self, x):
    if self.calls < 3:
        self.calls += 1
        return torch.zeros_like(x)
    return x


@starts_with(signs=itertools.cycle([1.0, -1.0]))
def iterator(self, x):
    return x * next(self.signs)


@starts_with(memory={})
def dictionary(self, x):
    y, self.memory["last"] = x - self.memory.get("last", 0), x
    return y


@starts_with(helper=types.SimpleNamespace(total=zeros()))
def helper_object(self, x):
    self.helper.total = self.helper.total + x
    return self.helper.total


@starts_with(a=nn.Buffer(randn(1, 3)), b=nn.Buffer(randn(1, 3)))
def buffers_that_swap(self, x):
    old, self.a, self.b = self.a, self.b + x, self.a
    return old


@starts_with(inner=Stateful(lambda self, x: setattr(self, "h", self.h + x), h=nn.Buffer(zeros())))
def buffer_of_a_submodule(self, x):
    self.inner(x)
    return self.inner.h


@starts_with(h=nn.Buffer(zeros()), w=nn.Parameter(zeros()), plain=zeros())
def data_assigned(self, x):
    outputs = []
    for tensor in (self.h, self.w, self.plain):
        old = tensor.data
        tensor.data = tensor + x
        outputs.append(old * tensor)
    return outputs


@starts_with(h=nn.Buffer(zeros()), w=nn.Parameter(zeros()), plain=[zeros()])
def data_written_in_place(self, x):
    self.h.data.copy_(self.h + x)
    self.w.data += x
    self.plain[0].data[:, 1:] = self.h[:, :2]
    return self.h * self.w + self.plain[0]


@starts_with(table=nn.Embedding(4, 3), index=None)
def lookup_that_only_the_first_call_may_make(self, x):
    if self.index is None:
        self.index = (x[0, :1] > 0).long() + 10
        return x
    return self.table(self.index - 10)


@starts_with(table=nn.Embedding(32, 3), steps=torch.tensor(0), sums=torch.zeros(3))
def plain_tensors_in_place(self, x):
    y = self.table.weight[self.steps + 1] * self.sums
    self.steps += 1
    self.sums.add_(0.5)
    return x + y


CARRIED = [
    plain_tensors_in_place,
    none_as_first_hidden_state,
    none_then_a_tuple,
    tuple_of_one_tensor_twice,
    attribute_made_by_the_first_call,
    none_then_written_in_place,
    delay_line,
    window_that_fills,
    ring_in_a_list,
    ring_in_a_buffer,
    counter,
    running_mean,
    decaying_float,
    float_from_a_tensor,
    toggle,
    warm_up,
    iterator,
    dictionary,
    helper_object,
    buffers_that_swap,
    buffer_of_a_submodule,
    data_assigned,
    data_written_in_place,
    lookup_that_only_the_first_call_may_make,
]


def contents(model):
    return pickle.dumps({k: repr(v) for m in model.modules() for k, v in vars(m).items()})


@torch.no_grad()
def assert_same_calls(program, model, shape=(1, 3), calls=7):
    for _ in range(calls):
        x = randn(shape)
        assert_close(program.run(x), model(x))


@pytest.mark.parametrize("make", CARRIED)
def test_state_is_carried(make):
    model = make()
    before = contents(model)
    program = ld.compile(model, (randn(1, 3),), "toy")
    assert contents(model) == before
    assert_same_calls(program, model)
    # The model's state has advanced, but `verify` must start from the file's initial state.
    after = contents(model)
    assert program.verify().ok
    assert contents(model) == after


def test_a_layer_that_every_phase_applies_runs_once(interpreter):
    for case in (none_as_first_hidden_state, attribute_made_by_the_first_call):
        ld.compile(case.values[0](), (randn(1, 3),), "toy")
    recurrent, averaging = ([node.op for node in graph] for graph in interpreter.graphs)
    assert ops.where not in recurrent
    assert averaging.count(ops.linear) == 1


@starts_with(head=nn.Linear(3, 3))
def stashed_activation(self, x):
    self.last, self.last_shape = self.head(x), x.shape
    return self.last + 1


@starts_with(log=[], text="", seen=np.int64(0), calls=0, seconds=0.0)
def statistics(self, x):
    self.log.append(x.mean())
    self.text += "."
    self.seen += 1
    self.calls += 1
    self.seconds += 0.1
    return x + 1


@starts_with(weight=nn.Parameter(randn(3, 3)), table=None, is_ready=False, offset=zeros())
def lazy_cache(self, x):
    if not self.is_ready:
        self.table, self.offset = self.weight.exp().t(), torch.arange(3.0)[None]
        self.is_ready = True
    return x @ self.table + self.offset


@starts_with(layer=nn.utils.spectral_norm(nn.Linear(3, 3)))
def recomputed_weight(self, x):
    return self.layer(x)


@starts_with(table=randn(1, 3), head=nn.Linear(3, 3))
def moved_to_where_it_is(self, x):
    self.table = self.table.to(x.device)
    self.head.weight.data = self.head.weight.data.to(x.dtype)
    return self.head(x + self.table)


@starts_with(ratio=torch.tensor(2.0), order=torch.tensor([2, 0, 1]))
def constants_read_into_python(self, x):
    return x[:, self.order.tolist()] if self.ratio / 4 < 1 else x


@pytest.mark.parametrize(
    "make",
    [
        moved_to_where_it_is,
        constants_read_into_python,
        stashed_activation,
        statistics,
        lazy_cache,
        recomputed_weight,
    ],
)
def test_harmless_writes_leave_no_state(make, interpreter):
    model = make()
    assert_same_calls(ld.compile(model, (randn(1, 3),), "toy"), model, calls=2)
    assert not interpreter.graphs[0].states
    assert ops.where not in [node.op for node in interpreter.graphs[0]]


@starts_with(history=[])
def growing_list(self, x):
    self.history.append(x)
    return sum(self.history)


@starts_with(keys=None)
def growing_tensor(self, x):
    self.keys = x if self.keys is None else torch.cat([self.keys, x])
    return self.keys.mean(0)


@starts_with(calls=0)
def branch_on_a_late_call(self, x):
    self.calls += 1
    return x if self.calls < 1000 else -x


@starts_with(phase=np.zeros(3, np.float32))
def array(self, x):
    self.phase += 1
    return x + torch.tensor(self.phase.tolist())


@starts_with(start=nn.Buffer(zeros()), h=None)
def alias_written_in_place(self, x):
    if self.h is None:
        self.h = self.start[:]
    return self.h.add_(x) + self.start


@starts_with(previous=None)
def result_that_grows(self, x):
    y, self.previous = x if self.previous is None else torch.cat([x, self.previous]), x
    return y


@starts_with(steps=torch.zeros(1))
def tensor_read_into_python(self, x):
    self.steps += 1
    return x * self.steps.tolist()[0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (growing_list, rf"`self.history` is read, and is still changing after {MAX_PHASES} calls"),
        (branch_on_a_late_call, r"`self.calls` is read.*\n.*py:\d+: self.calls \+= 1"),
        (growing_tensor, "`self.keys` is read"),
        (array, "`self.phase` is read"),
        (alias_written_in_place, "shares its memory"),
        (result_that_grows, "`self.previous` changes the shapes"),
        (tensor_read_into_python, "`self.steps` is state, and its elements are read into Python"),
    ],
    ids=lambda case: getattr(case, "id", ""),
)
def test_state_that_cannot_be_carried_is_refused(make, message):
    model = make.values[0]()
    before = contents(model)
    with pytest.raises(ld.UnsupportedError, match=message) as refusal:
        ld.compile(model, (randn(1, 3),), "toy")
    assert "test_python_state.py:" in str(refusal.value)
    assert contents(model) == before


ROWS = ({0: Dim("rows", max=9)},)


@starts_with(length=0, table=None)
def table_rebuilt_by_size(self, x):
    if self.table is None or len(self.table) < x.shape[0]:
        self.length, self.table = x.shape[0], torch.arange(x.shape[0])[:, None]
    return x + self.table[: x.shape[0]]


@starts_with(offset=0)
def offset_by_size(self, x):
    positions = torch.arange(x.shape[0]) + self.offset
    self.offset += x.shape[0]
    return x + positions[:, None]


@pytest.mark.parametrize("make", [stashed_activation, table_rebuilt_by_size, offset_by_size])
def test_writes_that_depend_on_a_dynamic_size(make):
    model = make()
    program = ld.compile(model, (randn(4, 3),), "toy", dynamic_shapes=ROWS)
    for rows in (3, 9, 1, 5):
        assert_same_calls(program, model, (rows, 3), calls=1)


@starts_with(first=None)
def first_size_is_kept(self, x):
    if self.first is None:
        self.first = torch.ones_like(x)
    return x * self.first.sum()


@pytest.mark.parametrize("make", [attribute_made_by_the_first_call, first_size_is_kept])
def test_state_of_a_dynamic_shape_is_refused(make):
    with pytest.raises(ld.UnsupportedError, match=r"`self\.\w+` has a shape or a value that is"):
        ld.compile(make(), (randn(4, 3),), "toy", dynamic_shapes=ROWS)


def fx_leaf(x):
    return 2 * x


def test_globals_that_the_tracer_wraps_are_not_state(monkeypatch):
    # `torch.fx.wrap` adds to this table, and must otherwise be called at the top of a module.
    for name in ("fx_leaf", "len"):
        monkeypatch.setitem(_symbolic_trace._wrapped_fns_to_patch, (0, name), globals())

    def step(self, x):
        self.total = self.total + fx_leaf(x) * len(x)
        return self.total

    model, leaf = Stateful(step, total=zeros()), fx_leaf
    assert_same_calls(ld.compile(model, (randn(1, 3),), "toy"), model)
    assert (fx_leaf, "len" in globals()) == (leaf, False)


def test_state_in_closures_and_classes_is_carried_and_left_alone():
    outer = {"last": zeros()}

    class Shared(nn.Module):
        calls = 0

        def __init__(self):
            super().__init__()
            self.head, self.total = nn.Linear(3, 3), zeros()
            self.head.register_forward_hook(
                lambda *call: setattr(self, "total", self.total + call[2])
            )

        def forward(self, x):
            Shared.calls += 1
            y, outer["last"] = outer["last"] + self.head(x), x
            return y * Shared.calls + self.total

    model, last = Shared(), outer["last"]
    program = ld.compile(model, (randn(1, 3),), "toy")
    assert program.verify().ok
    assert (Shared.calls, outer["last"] is last, model.total.any()) == (0, True, False)
    assert_same_calls(program, model)


def test_verify_runs_the_module_and_not_its_graph():
    model = Stateful(lambda self, x: x + (1 if torch.compiler.is_exporting() else 2))
    assert not ld.compile(model, (randn(3),), "toy").verify().ok


def test_verify_calls_a_module_without_state_several_times(tmp_path):
    def step(self, x):
        with (tmp_path / "calls").open("a") as log:
            log.write(".")
            return x * (log.tell() // 3)

    assert not ld.compile(Stateful(step), (randn(3),), "toy").verify().ok


def test_methods_share_state_that_one_of_them_resets():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.h, self.steps = nn.GRUCell(3, 3), None, 0

        def step(self, x):
            self.h, self.steps = self.cell(x, self.h), self.steps + 1
            return self.h

        def peek(self, x):
            return x if self.h is None else self.h * self.steps

        def reset(self, x):
            self.h = None
            return x + 1

    # The toy backend's file holds one method, so this runs the imported graphs.
    model, names = Stream(), ("step", "peek", "reset")
    methods = {name: getattr(model, name) for name in names}
    sources = to_sources(methods, dict.fromkeys(names, (randn(1, 3),)), None, None, {})
    module, state = sources.import_({})[0], {}
    for name in random.Random(0).choices(names, weights=(3, 3, 1), k=40):
        x = randn(1, 3)
        assert_close(run_graph(module.methods[name].graph, [x], state), [methods[name](x)])
