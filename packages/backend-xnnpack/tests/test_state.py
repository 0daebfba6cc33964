"""Buffers and inputs that a model writes keep PyTorch's values over several calls."""

import pytest
import torch
from torch import nn, randn

from lowerdeck.testing import assert_close


class Stateful(nn.Module):
    def __init__(self, step, shape=(4, 3)):
        super().__init__()
        self.step = step
        self.register_buffer("a", randn(shape))
        self.register_buffer("b", randn(shape))

    def forward(self, *inputs):
        return self.step(self, *inputs)


def accumulate(model, x):
    return model.a.add_(x)


def swap(model, x):
    old = model.a.clone()
    model.a.copy_(model.b)
    model.b.copy_(old)
    return model.a * x


def return_the_old_value(model, x):
    old = model.a.clone()
    model.a.mul_(x)
    return old


def rebind(model, x):
    model.a = model.a.tanh() + x
    return model.a + model.b


def store_the_input_twice(model, x):
    result = model.a - 2 * model.b
    model.a.copy_(x)
    model.b.copy_(x)
    return result


def store_one_result_twice(model, x):
    result = model.a.cumsum(0) + model.b
    model.b.copy_(model.a.copy_(result.cumsum(1)))
    return result


def clear_after_reading(model, x):
    result = model.a + x
    model.a.zero_()
    return result


def write_through_a_view(model, x):
    model.a.t()[1].add_(x[:, 0])
    return model.a.flatten()


@pytest.mark.parametrize(
    "step",
    [
        accumulate,
        swap,
        return_the_old_value,
        rebind,
        store_the_input_twice,
        store_one_result_twice,
        clear_after_reading,
        write_through_a_view,
    ],
)
def test_state_over_several_calls(check, step):
    check(Stateful(step), randn(4, 3), then=[(randn(4, 3),) for _ in range(3)], fallbacks=None)


def test_reset_and_verify_leave_model_and_state_alone(check):
    model, x = Stateful(accumulate), randn(4, 3)
    initial = model.a.clone()
    program = check(model, x)
    assert program.verify().ok
    assert_close(program.run(x), initial + 2 * x)
    program.reset()
    assert_close(program.run(x), initial + x)
    assert torch.equal(model.a, initial)


def write_cache(model, position, row):
    return model.a.index_copy_(0, position, row.tanh()).sum(0)


def test_a_cache_is_written_in_place(check):
    calls = [(torch.tensor([position]), randn(1, 64)) for position in (3, 200, 3, 0)]
    model = Stateful(write_cache, (256, 64))
    program = check(model, *calls[0], then=calls[1:], fallbacks=["index_copy_"])
    assert program.report.kernel_calls == {"aten::index_put_": 1}
    assert program.report.memory.arena_bytes < 1.05 * model.a.nbytes


def test_a_cache_whose_old_value_is_read_later_is_copied(check):
    def step(model, position, row):
        old = model.a.clone()
        return model.a.index_copy_(0, position, row) - old

    calls = [(torch.tensor([position]), randn(1, 3)) for position in (3, 1, 3)]
    check(Stateful(step), *calls[0], then=calls[1:], fallbacks=["index_copy_"])


def test_a_position_kept_in_state(check):
    class Ring(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("ring", torch.zeros(3, 2))
            self.register_buffer("count", torch.tensor(0))

        def forward(self, x):
            self.ring[(self.count % 3).view(1)] = x
            self.count += 1
            return self.ring.mean(0)

    check(Ring(), randn(2), then=[(randn(2),) for _ in range(4)], fallbacks=None)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_written_input_changes_for_the_caller(check, layout):
    check(lambda x: x.relu_() + 1, randn(1, 2, 3, 4).to(memory_format=layout))
