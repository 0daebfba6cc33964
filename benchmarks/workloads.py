"""The calls that a model is measured on, and eager PyTorch's answer."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from models import zoo
from models.llama import Llama, decode_step


class Workload(NamedTuple):
    calls: list[tuple[Tensor, ...]]
    """The last is the one to time and check. Any others lead up to it, to fill the state."""
    expected: list[Tensor]

    @classmethod
    def of(cls, name: str) -> Self:
        model, make_inputs = zoo.load(name)
        calls = [make_inputs()]
        if isinstance(model, Llama):
            middle = model.config.context // 2
            calls = [decode_step(model.config, position) for position in range(middle + 1)]
        results = [model(*inputs) for inputs in calls]
        return cls(calls, pytree.tree_leaves(results[-1]))

    def save(self, path: Path) -> Path:
        torch.save(tuple(self), path)
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(*torch.load(path))
