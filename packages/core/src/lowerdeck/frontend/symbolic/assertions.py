"""Imports a model's assertions as `check` nodes, which fail the call when they do not hold."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch._ops import OpOverload

from lowerdeck.frontend.symbolic.conditions import as_boolean
from lowerdeck.frontend.symbolic.messages import located
from lowerdeck.frontend.symbolic.scalars import Scalar
from lowerdeck.ir import Builder, Node, TensorType, Value, ops
from lowerdeck.ir.op import Attrs
from lowerdeck.ir.ops.aten_call import aten_name

_ASSERTIONS = (
    "assert_async",
    "assert_scalar",
    "sym_constrain_range",
    "sym_constrain_range_for_size",
)
_GENERATED_MESSAGE = "Runtime assertion failed for expression"
"""Export replaces the message of a `torch._check` by this, which names only its own symbols."""


def _plain_name(op: OpOverload) -> str:
    return aten_name(op).removeprefix("_functional").removeprefix("_")


def is_assertion(op: OpOverload) -> bool:
    return _plain_name(op) in _ASSERTIONS


def import_assertion(b: Builder, op: OpOverload, arguments: Mapping[str, Any]) -> Any:
    """Add the checks of an assertion. Return its dependency token, if it has one."""
    if "size" in arguments:
        _require_range(b, op, arguments["size"], arguments["min"], arguments["max"])
    else:
        text = arguments.get("assert_msg") or ""
        has_text = text and not text.startswith(_GENERATED_MESSAGE)
        # Few targets have float64, and an assertion seldom depends on the last bit of a result.
        condition = as_boolean(b, arguments["self"], floats=torch.float32)
        require(
            b, condition, "An assertion of the model failed" + (f": {text}" if has_text else "")
        )
    return arguments.get("dep_token")


def _require_range(
    b: Builder, op: OpOverload, number: Any, low: int | None, high: int | None
) -> None:
    if low is None and _plain_name(op).endswith("_for_size"):
        low = 0
    for compare, limit, words in ((operator.ge, low, "least"), (operator.le, high, "most")):
        if limit is not None:
            holds = Scalar(True, lambda _: True, function=compare, arguments=(number, limit))
            require(b, as_boolean(b, holds), f"The model requires a number of at {words} {limit}")


def require(b: Builder, condition: Value, problem: str) -> None:
    """Fail the call unless every element of `condition` is true, naming the model's source line."""
    # A check tests every element itself, so a preceding `all()` is skipped.
    while step := condition.made_by(ops.reshape, ops.amin):
        condition = step.inputs[0]
    if condition.data is not None and condition.data.all():
        return
    attrs = Attrs({"message": located(problem, b.origin)})
    # The node is inserted directly. A builder would evaluate a false constant at once and fail,
    # even in a branch that is never taken.
    check = Node(ops.check, [condition], attrs, [TensorType(torch.bool, ())], b.origin)
    b.graph.insert(check, b.before)
