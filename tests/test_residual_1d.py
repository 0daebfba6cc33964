"""One-dimensional residual CNNs with padding and pooling, beside ExecuTorch's int8 for TOSA."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.int8_tasks import Task

POOLS = {
    "max": functools.partial(F.max_pool1d, kernel_size=3, stride=2, padding=1),
    "average": functools.partial(F.avg_pool1d, kernel_size=2),
    "padded_average": functools.partial(
        F.avg_pool1d, kernel_size=3, stride=2, padding=1, count_include_pad=False
    ),
}


class CausalResidualNet(nn.Module):
    def __init__(self, pool, padding_mode):
        super().__init__()
        self.pool, self.padding_mode = pool, padding_mode
        self.stem, self.head = nn.Conv1d(4, 16, 5, padding=2), nn.Linear(16, 6)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv1d(16, 16, 3), nn.ReLU(), nn.Conv1d(16, 16, 3, padding=1))
            for _ in range(2)
        )

    def forward(self, x):
        x = self.stem(x).relu()
        for block in self.blocks:
            x = self.pool((x + block(F.pad(x, (2, 0), self.padding_mode))).relu())
        return self.head(x.mean(-1))


@pytest.mark.long
@pytest.mark.parametrize("padding_mode", ["constant", "reflect"])
@pytest.mark.parametrize("pool", POOLS)
def test_the_error_on_new_inputs_is_below_executorchs(pool, padding_mode):
    from benchmarks import tosa_peer

    torch.manual_seed(0)
    model = CausalResidualNet(POOLS[pool], padding_mode).eval().requires_grad_(False)
    # A few inputs would mostly show whether one of them happens to exceed the calibrated range.
    batches = [(x,) for x in torch.randn(72, 1, 4, 64)]
    task = Task(model, batches[:8], batches[8:])
    _, ours = task.measure_lowerdeck("tosa")
    assert ours["error"] < task.error_of(tosa_peer.quantize(task.export(), task.calibration))
