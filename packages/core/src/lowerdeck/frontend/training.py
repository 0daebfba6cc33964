"""Refuses a model that was exported in training mode.

`module.training` is no guide, since wrappers often leave it set with nothing in them that trains.
The arguments of the calls in the graph are.
"""

from collections.abc import Iterable

from torch import fx
from torch._ops import OpOverload

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend import schemas
from lowerdeck.frontend.walker import origin_of


def refuse_training(calls: Iterable[fx.Node]) -> None:
    for node in calls:
        if isinstance(node.target, OpOverload) and _trains(node.target, node):
            origin = origin_of(node)
            raise LowerdeckError(
                f"The model is in training mode: {origin.op} would drop or learn on every call.\n"
                f"  {origin}\n  Call `model.eval()` before compiling or exporting."
            )


def _trains(op: OpOverload, node: fx.Node) -> bool:
    arguments = schemas.bind(op, node.args, node.kwargs)
    if arguments.get("training") or arguments.get("use_input_stats"):
        # A norm without running statistics uses the batch's own in eval mode too.
        return (
            arguments.get("running_mean") is not None
            or "noise" in arguments
            or "lower" in arguments
        )
    if arguments.get("train"):
        return bool(arguments.get("p") or arguments.get("dropout"))
    return bool(arguments.get("dropout_p"))
