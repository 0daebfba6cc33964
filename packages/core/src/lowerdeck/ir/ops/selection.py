"""The operators by which a tensor's values decide a size."""

import torch

from lowerdeck.ir.dims import Dim, Symbol
from lowerdeck.ir.op import Trait, operator, require
from lowerdeck.ir.ops.checks import CheckFailedError
from lowerdeck.ir.types import TensorType


def _define_size_type(number: TensorType, *, symbol: Symbol, message: str) -> TensorType:
    require((number.dtype, number.shape) == (torch.int64, ()), "the size is not one int64")
    require(symbol.from_data, "the symbol is the size of an input")
    return number


@operator(_define_size_type, Trait.EFFECT | Trait.MOVEMENT)
def define_size(number: torch.Tensor, *, symbol: Symbol, message: str) -> torch.Tensor:
    """Take a size from a tensor's value, for later operators to use in their shapes.

    This gives `symbol` its value. Memory is planned at the symbol's bounds, so a number outside
    them fails the call with `message`. The result is the number itself, and nothing needs to read
    it: a node depends on this one by naming the symbol.
    """
    if not symbol.low <= int(number) <= symbol.high:
        raise CheckFailedError(message)
    return number


def _nonzero_type(mask: TensorType, *, count: Dim) -> TensorType:
    require(mask.dtype == torch.bool and mask.rank > 0, "the mask is not boolean, or has no axis")
    return TensorType(torch.int64, (count, mask.rank))


@operator(_nonzero_type)
def nonzero(mask: torch.Tensor, *, count: int) -> torch.Tensor:
    """The coordinates of a mask's true elements, one row for each, in row-major order.

    `count` is the number of those elements, which a `define_size` has taken from the mask.
    """
    return mask.nonzero()
