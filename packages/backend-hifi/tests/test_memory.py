"""Memory planning: state, inputs written in place, and results that reuse an operand's buffer."""

import tracemalloc

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing

pytestmark = pytest.mark.usefixtures("cc")


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("slots", randn(64, 16))

    def forward(self, row, position):
        self.slots.index_copy_(0, position, row)
        return self.slots.sum(0)


def test_a_cache_is_updated_in_place_and_reset():
    first, second = ((randn(1, 16), torch.tensor([position])) for position in (3, 63))
    model = Cache()
    program = testing.check(model, *first, target="hifi4", then=[second])
    assert dict(program.report.kernel_calls) == {"ld_put_i64": 1, "ld_sum_f32": 1}
    assert program.report.memory.arena_bytes <= model.slots.nbytes + 2 * 64 + 16
    program.reset()
    testing.assert_close(program.run(*second), model(*second))


@pytest.mark.parametrize("position", [64, -1, 2**32])
def test_an_index_out_of_range_names_its_layer(position):
    program = ld.compile(Cache().eval(), (randn(1, 16), torch.tensor([99])), "hifi4")
    with pytest.raises(
        ld.LowerdeckError, match=r"call 1, ld_put_i64 for index_copy.*memory.py:\d+"
    ):
        program.run(randn(1, 16), torch.tensor([position]))


def test_integer_division_by_zero_is_an_error():
    inputs = torch.tensor([5, -(2**63)]), torch.tensor([2, -1])
    program = ld.compile(testing.as_module(torch.remainder), inputs, "hifi4")
    assert program.run(*inputs).tolist() == [1, 0]
    with pytest.raises(ld.LowerdeckError, match="division by zero"):
        program.run(inputs[0], torch.tensor([1, 0]))


class SwapsState(nn.Module):
    """A model whose state updates read each other, and which returns the overwritten values."""

    def __init__(self):
        super().__init__()
        for name in ("first", "second", "history"):
            self.register_buffer(name, randn(8))
        self.register_buffer("count", torch.tensor(0))

    def forward(self, x, written, unused):
        old, before = self.first.clone(), written.clone()
        self.first.copy_(self.second)
        self.second.copy_(old)
        self.history.copy_(torch.cat([self.history[4:], x[:4]]))
        self.count += 1
        written.mul_(2).add_(old)
        return old, before, x, x, self.history * self.count, self.count, torch.ones(2), None, 7


def test_updates_and_outputs_never_see_each_others_writes():
    calls = [(randn(8), randn(8), torch.empty(0, 3)) for _ in range(3)]
    testing.check(SwapsState(), *calls[0], target="hifi4", then=calls[1:])


def test_a_chain_needs_one_buffer():
    program = testing.check(lambda x: (x.abs().sqrt() + 1).exp().relu(), randn(256), target="hifi4")
    assert program.report.memory.arena_bytes == 1024


def test_overlapping_views_are_never_overwritten():
    def model(x):
        y = x.exp()
        return y[:16] + y[16:], x[4:20].neg() * x[:16], y.view(4, 8) - y.view(4, 8)[:1]

    testing.check(model, randn(32), target="hifi4")


def test_a_channels_last_image_needs_no_transpose():
    image = randn(1, 4, 6, 5).to(memory_format=torch.channels_last)
    report = testing.check(nn.Conv2d(4, 6, 3), image, target="hifi4").report
    assert dict(report.kernel_calls) == {"xa_nn_conv2d_std_f32": 1}
    assert report.to_dict()["file_ends"][0]["shape"] == [1, 6, 5, 4]


@pytest.mark.parametrize("index", [2, -1, 1 - 2**63])
def test_a_scatter_out_of_range_fails(index):
    model, x = testing.as_module(lambda x, i: x.scatter(1, i, 1.0)), randn(2, 2)
    program = ld.compile(model, (x, torch.tensor([[0], [1]])), "hifi4")
    with pytest.raises(ld.LowerdeckError, match="range"):
        program.run(x, torch.tensor([[0], [index]]))


def test_the_text_of_the_weights_is_never_held_whole(tmp_path):
    model = nn.Linear(1000, 2001)
    exported = torch.export.export(model, (randn(1, 1000),))
    ld.compile(nn.Linear(2, 2), (randn(1, 2),), "hifi4")
    tracemalloc.start()
    program = ld.compile(exported, target="hifi4")
    for _ in range(2):
        program.save(tmp_path / "model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.nbytes
    saved = [path for path in (tmp_path / "model").rglob("*.*") if path.suffix != ".sha256"]
    assert program.report.file_bytes == sum(path.stat().st_size for path in saved)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_changing_the_model_after_compiling_does_not_change_the_folder(scheme):
    """The text is written only when saving, so it must come from a copy of the weights."""
    model, x = nn.Sequential(nn.Linear(300, 301), nn.LayerNorm(301)), randn(64, 300)
    program = ld.compile(model, (x,), "hifi4", quantize=scheme and ld.Quantize(scheme, [(x,)]))
    expected = model(x).detach()
    for parameter in model.parameters():
        parameter.data.zero_()
    testing.assert_close(program.run(x), expected, 0.05 if scheme else 1e-5)
