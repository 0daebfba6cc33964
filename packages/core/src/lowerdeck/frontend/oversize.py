"""Refuses a graph that is past the limits, before any work is spent on it."""

from collections.abc import Sequence

import torch
from torch import fx

from lowerdeck import limits
from lowerdeck.errors import UnsupportedError
from lowerdeck.frontend.walker import origin_of


def refuse_oversize(calls: Sequence[fx.Node]) -> None:
    if len(calls) > limits.OPERATORS:
        raise UnsupportedError(
            f"The model has {len(calls):,} operators, and the limit is {limits.OPERATORS:,}. "
            "torch.export writes out every turn of a Python loop: compile the loop's body, and "
            "call it from the application."
        )
    for call in calls:
        result = call.meta.get("val")
        if not isinstance(result, torch.Tensor) or not isinstance(count := result.numel(), int):
            continue
        if count > limits.TENSOR_ELEMENTS:
            raise UnsupportedError(
                f"A tensor of shape {list(result.shape)} has {count:,} elements, and the limit is "
                f"{limits.TENSOR_ELEMENTS:,}.\n  {origin_of(call)}\n  Compute it in pieces."
            )
