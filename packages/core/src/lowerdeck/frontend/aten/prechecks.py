"""Refuses a model that is too large or in training mode, before any work is spent on it."""

from collections.abc import Sequence

import torch
from torch import fx
from torch._ops import OpOverload

from lowerdeck import limits
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.aten import schemas
from lowerdeck.frontend.aten.fx_graphs import origin_of


def refuse_oversize(calls: Sequence[fx.Node]) -> None:
    """Raise if the graph has more operators, or a larger tensor, than `limits` allows."""
    if len(calls) > limits.OPERATORS:
        raise UnsupportedError(
            f"The model has {len(calls):,} operators, and the limit is {limits.OPERATORS:,}. "
            "torch.export unrolls every Python loop: compile the loop's body, and call it from "
            "the application."
        )
    for call in calls:
        result = call.meta.get("val")
        if not isinstance(result, torch.Tensor) or not isinstance(count := result.numel(), int):
            continue
        if count > limits.TENSOR_ELEMENTS:
            raise UnsupportedError(
                f"A tensor of shape {list(result.shape)} has {count:,} elements, and the limit is "
                f"{limits.TENSOR_ELEMENTS:,}.\n  {origin_of(call)}\n  Compute it in smaller parts."
            )


def refuse_training(calls: Sequence[fx.Node]) -> None:
    """Raise if a call applies dropout or updates running statistics.

    The calls' arguments decide, and not `module.training`, because wrappers often leave that flag
    set although nothing in them trains.
    """
    for node in calls:
        if isinstance(node.target, OpOverload) and _is_training(node.target, node):
            origin = origin_of(node)
            raise LowerdeckError(
                f"The model is in training mode: {origin.op} would draw random numbers or update "
                f"its statistics on every call.\n  {origin}\n"
                "  Call `model.eval()` before compiling or exporting."
            )


def _is_training(op: OpOverload, node: fx.Node) -> bool:
    arguments = schemas.bind(op, node.args, node.kwargs)
    if arguments.get("training") or arguments.get("use_input_stats"):
        # A norm without running statistics uses those of the batch in eval mode too.
        is_random_relu = "noise" in arguments or "lower" in arguments
        return arguments.get("running_mean") is not None or is_random_relu
    if arguments.get("train"):
        return bool(arguments.get("p") or arguments.get("dropout"))
    return bool(arguments.get("dropout_p"))
