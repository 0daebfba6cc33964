"""Python state and export's assumptions about sizes, in files on the runtime."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import lowerdeck as ld
from lowerdeck import plugins
from lowerdeck.testing import as_module, assert_close


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.table = nn.GRU(4, 4), nn.Embedding(32, 4)
        self.h, self.previous, self.position = None, None, 0

    def forward(self, x):
        self.position += 1
        y, self.h = self.gru(x + self.table.weight[self.position], self.h)
        change, self.previous = y if self.previous is None else y - self.previous, y
        return change


@torch.no_grad()
def test_python_state_is_carried():
    model = Stream().eval()
    program = ld.compile(model, (randn(1, 1, 4),), "xnnpack")
    assert program.report.delegate_calls
    for x in randn(5, 1, 1, 4):
        assert_close(program.run(x), model(x))
    assert program.verify().ok


@pytest.mark.parametrize(
    ("function", "dim", "good", "bad"),
    [
        (lambda x: x + 1 if x.shape[0] % 2 == 0 else x, Dim.AUTO(max=20), 4, 5),
        (lambda x: x + 1 if int(x.shape[0] * 0.3) == 2 else x, Dim.AUTO(max=20), 9, 10),
        (lambda x: x + 1 if x.shape[0] > 1 else x, Dim("n", min=1, max=20), 2, 1),
    ],
)
def test_the_saved_file_fails_on_a_size_that_takes_another_path(function, dim, good, bad, tmp_path):
    shapes = (({0: dim},),)
    program = ld.compile(as_module(function), (randn(8),), "xnnpack", dynamic_shapes=shapes)
    program.save(tmp_path / "model.pte")
    runner = plugins.find_runner(plugins.find_target("xnnpack"))
    session = runner.sessions(tmp_path / "model.pte")["forward"]
    assert_close(session.run([torch.zeros(good)]), [torch.ones(good)])
    with pytest.raises(ld.LowerdeckError, match=r"torch\.export assumed|must"):
        session.run([torch.zeros(bad)])


def test_threads_write_the_same_bytes_as_one(tmp_path):
    model, x = Stream().eval(), randn(1, 1, 4)

    def build(name):
        ld.compile(model, (x,), "xnnpack").save(tmp_path / name)
        return (tmp_path / name).read_bytes()

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(build, "ab")) == [build("alone")] * 2
