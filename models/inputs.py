"""Factories of random inputs. Each call draws a fresh tuple of a model's arguments."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

InputMaker = Callable[[], tuple[Tensor, ...]]
ModelAndInputs = tuple[nn.Module, InputMaker]


def floats(*shapes: tuple[int, ...]) -> InputMaker:
    return lambda: tuple(torch.randn(shape) for shape in shapes)


def channels_last(shape: tuple[int, ...]) -> InputMaker:
    return lambda: (torch.randn(shape).to(memory_format=torch.channels_last),)


def random_tokens(vocabulary: int, length: int) -> Tensor:
    return torch.randint(vocabulary, (1, length))
