"""The `check` operator, which enforces the model's assertions and the compiler's assumptions."""

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir.op import Trait, operator, require
from lowerdeck.ir.types import TensorType


class CheckFailedError(LowerdeckError, RuntimeError):
    """The inputs of a call break an assertion of the model, or an assumption of the compiler."""


def _check_type(condition: TensorType, *, message: str, is_guard: bool = False) -> TensorType:
    require(condition.dtype == torch.bool, "the condition is not boolean")
    return TensorType(torch.bool, ())


@operator(_check_type, Trait.EFFECT)
def check(condition: torch.Tensor, *, message: str, is_guard: bool = False) -> torch.Tensor:
    """Fail the call unless every element of the condition is true.

    `message` is a sentence for the user that says what was required. Nothing reads the result.
    `is_guard` is true if the condition is one that `torch.export` assumed about the input sizes.
    """
    if not condition.all():
        raise CheckFailedError(message)
    return torch.tensor(True)
