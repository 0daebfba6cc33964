"""Seeded random shapes and tensors: mostly ordinary ones, and sometimes an extreme one."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch

_MOST_ELEMENTS = 4000


@dataclass(frozen=True)
class Constant:
    """An operand that is known when compiling."""

    data: torch.Tensor


Operand = torch.Tensor | Constant


class Draw(random.Random):
    """A random number generator that also draws shapes, types and operands."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self._generator = torch.Generator().manual_seed(self.getrandbits(32))

    def seldom(self) -> bool:
        return self.random() < 0.15

    def mostly(self, usual: Sequence[int], unusual: Sequence[int]) -> int:
        return self.choice(unusual if self.seldom() else usual)

    def dtype(self) -> torch.dtype:
        others = [torch.int64, torch.int32, torch.bool]
        return self.choice(others) if self.random() < 0.3 else torch.float32

    def shape(self, least_rank: int = 0) -> list[int]:
        rank = max(self.mostly([1, 2, 3, 4], [0, 5, 6, 7]), least_rank)
        shape = [self.mostly([2, 3, 4, 5], [1, 1, 1, 17, 300]) for _ in range(rank)]
        while math.prod(shape) > _MOST_ELEMENTS:
            shape[self.randrange(rank)] = self.randint(1, 2)
        return shape

    def broadcastable(self, shape: Sequence[int]) -> list[int]:
        return [self.choice([1, size]) for size in shape] if self.random() < 0.5 else list(shape)

    def tensor(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Draw a tensor with no element near a multiple of 0.5, where rounding jumps."""
        halves = torch.randint(-5, 5, tuple(shape), generator=self._generator)
        if dtype == torch.bool:
            return halves >= 0
        if not dtype.is_floating_point:
            return (halves + (halves >= 0)).to(dtype)
        return (halves + 0.25 + torch.rand(tuple(shape), generator=self._generator) / 2) / 2

    def operand(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Operand:
        data = self.tensor(shape, dtype)
        return Constant(data) if self.random() < 0.4 else data

    def weights(self, *shape: int) -> Operand:
        """Draw a layer's weights, scaled so that its results are as large as its inputs."""
        data = self.tensor(shape) / math.sqrt(2 * math.prod(shape[1:]))
        return data if self.random() < 0.08 else Constant(data)

    def indices(self, count: int, size: int) -> Operand:
        """Draw distinct indices below `size`."""
        data = torch.tensor(self.sample(range(size), min(count, size)))
        return Constant(data) if self.random() < 0.3 else data
