"""Operators that only move data run in the delegate and match PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn


def assign(x):
    y = x * 2
    y[:, 1:3] = 0
    y[0] += 1
    return y


MOVES = {
    "reshape": lambda x: x.reshape(6, -1),
    "permute": lambda x: x.permute(2, 0, 1),
    "slice": lambda x: x[1:, :-1, 2:5],
    "select": lambda x: x[:, -2],
    "strided_slice": lambda x: (x[..., ::2], x[..., 1::2], x[:, ::3], x[:, 1::2, ::4]),
    "split": lambda x: (*x.split([1, 3], 1), *x.chunk(2, -1), *x.unbind(0)),
    "pad": lambda x: F.pad(x, (1, 2, 0, 1), value=1.5),
    "negative_pad": lambda x: F.pad(x, (-1, 2, 1, -2)),
    "stack": lambda x: torch.stack([x, -x], -1),
    "expand": lambda x: x[:, :1].expand(2, 3, 4, 6),
    "repeat": lambda x: x.repeat(2, 1, 3),
    "repeat_interleave": lambda x: x.repeat_interleave(2, 1),
    "flip": lambda x: x.flip(0, 2),
    "roll": lambda x: x.roll((1, -2), (1, 2)),
    "constant_indices": lambda x: x[:, [3, 0, 1, -1]],
    "unfold": lambda x: x.unfold(2, 3, 2),
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "assign": assign,
}


@pytest.mark.parametrize("name", MOVES)
def test_movement(check, name):
    check(MOVES[name], randn(3, 4, 6))


@pytest.mark.parametrize("count", [2, 3, 4, 5, 6, 26, 31])
def test_concat(check, count):
    parts = [randn(2, 1 + index % 3, 3) for index in range(count)]
    check(lambda *parts: torch.cat(parts, 1), *parts)
