"""Seeded random models with shared values, repeated outputs and state."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from lowerdeck.testing import random_layers, random_views
from lowerdeck.testing.random_views import Step

# Each recipe of a family draws parameters that suit two operands, and returns a step to replay.
FAMILIES = {"views": random_views, "layers": random_layers}


class _Replay(torch.nn.Module):
    state: Tensor

    def __init__(self, state: Tensor) -> None:
        super().__init__()
        self.register_buffer("state", state)
        self.steps: list[tuple[Step, int, int]] = []
        self.returned: Sequence[int] = ()

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        values = [*inputs, self.state]
        for function, first, second in self.steps:
            values.append(function(values[first], values[second]))
        return tuple(values[index] for index in self.returned)


def random_model(
    seed: int, steps: int = 20, *, family: str = "views"
) -> tuple[torch.nn.Module, tuple[Tensor, ...]]:
    """Return a random model of `steps` operators, and its inputs.

    A model of the family `views` is small, and may write to its inputs and to a buffer. A model of
    the family `layers` is a branching network of convolutions, pools, norms and attention.
    """
    if family not in FAMILIES:
        raise ValueError(f"There is no family {family!r}. Choose from {', '.join(FAMILIES)}.")
    rng, source = random.Random(seed), FAMILIES[family]
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        shape = source.draw_shape(rng)
        *inputs, state = (torch.randn(shape) for _ in range(3))
        model, values = _Replay(state.clone()), [*(x.clone() for x in inputs), state]
        while len(model.steps) < steps:
            recipe = rng.choice(source.RECIPES)
            # Recent values are likelier, which makes for deep chains.
            first, second = (max(rng.choices(range(len(values)), k=draws)) for draws in (3, 1))
            if values[first] is state and not source.WRITES_IN_PLACE:
                # A buffer that is never written is a constant, and its layers would be folded away.
                first = 0
            try:
                function = recipe(rng, values[first], values[second])
                result = function(values[first], values[second])
            except (RuntimeError, IndexError, ValueError):
                # PyTorch itself rejects this step for these operands, so draw another.
                continue
            if 0 < result.numel() <= source.MOST_ELEMENTS:
                model.steps.append((function, first, second))
                values.append(result)
    model.returned = [*rng.choices(range(len(values)), k=3), len(values) - 1]
    if source.RETURNS_EVERY_BRANCH:
        continued = {first for _, first, _ in model.steps}
        model.returned = [index for index in range(len(values)) if index not in continued]
    return model.eval(), tuple(inputs)
