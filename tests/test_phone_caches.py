"""Attention over the filled part of a cache, with the phones' settings."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from lowerdeck import testing

CONTEXT, DEPTH = 512, 64


class Windowed(nn.Linear):
    def __init__(self):
        super().__init__(DEPTH, DEPTH)
        self.register_buffer("cache", randn(1, 1, CONTEXT, DEPTH))

    def forward(self, x, positions):
        query, keys, at = super().forward(x), torch.arange(CONTEXT), positions[:, None]
        cache = self.cache.index_copy_(2, positions, query[:, :1])
        mask = (keys <= at) & (keys > at - 20)
        return F.scaled_dot_product_attention(query, cache, cache, mask, enable_gqa=True)


@pytest.mark.parametrize("separate_weights", [False, True])
def test_a_sliding_window_that_moves_back_and_forth(on_phone, separate_weights):
    calls = [
        (randn(1, 2, rows, DEPTH), torch.arange(start, start + rows))
        for start, rows in ((0, 4), (CONTEXT - 8, 8), (30, 1))
    ]
    rows = torch.export.Dim("rows", max=8)
    program = testing.check(
        Windowed(),
        *calls[0],
        target="xnnpack",
        then=calls[1:],
        fallbacks=None,
        dynamic_shapes=({2: rows}, {0: rows}),
        options={"separate_weights": separate_weights},
    )
    assert "aten::empty.out" in program.report.kernel_calls
