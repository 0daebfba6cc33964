"""The calls that a model is measured on, and eager PyTorch's results for the last of them."""

from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from benchmarks import architectures
from models.llama import Llama, decode_step


class Workload(NamedTuple):
    calls: list[tuple[Tensor, ...]]
    """The inputs of each call. The last is timed and checked, and the others fill the state."""
    expected: list[Tensor]

    def save(self, path: Path) -> Path:
        torch.save(tuple(self), path)
        return path

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(*torch.load(path))


def saved_workload(name: str, folder: Path) -> Path:
    """Return the file of a zoo model's workload, and write it first if the folder lacks it."""
    path = folder / f"{name}.workload"
    if path.exists():
        return path
    model, make_inputs = architectures.load(name)
    calls = [make_inputs()]
    if isinstance(model, Llama):
        middle = model.config.context // 2
        calls = [decode_step(model.config, position) for position in range(middle + 1)]
    results = [model(*inputs) for inputs in calls]
    return Workload(calls, pytree.tree_leaves(results[-1])).save(path)
