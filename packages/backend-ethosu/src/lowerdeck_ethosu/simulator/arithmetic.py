"""The NPU's fixed-point arithmetic. Values are held in int64, whatever their own width."""

import enum
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
_Integers = TypeVar("_Integers", int, Array)

_SAFE_PRODUCT = 1 << 62
"""A product below this limit still fits in int64 after its rounding term is added."""


class Rounding(enum.Enum):
    NATURAL = enum.auto()
    """Round to nearest, with halves going up. This is TOSA's single rounding."""
    AWAY_FROM_ZERO = enum.auto()
    """Round to nearest, with halves going away from zero."""
    DOUBLE = enum.auto()
    """Round first to 31 bits and then to the result, as TensorFlow Lite does."""
    DOUBLE_UPWARD = enum.auto()
    TOWARD_ZERO = enum.auto()
    DOWN = enum.auto()


def signed(bits: _Integers, width: int) -> _Integers:
    """Interpret the low `width` bits as a two's complement number."""
    sign = 1 << width - 1
    return (bits & 2 * sign - 1 ^ sign) - sign


def magnitude(values: Array) -> int:
    return max(int(values.max()), -int(values.min()))


@dataclass(frozen=True)
class Scale:
    """Multiplies by `multiplier / 2**shift` and rounds. Arrays broadcast against the values."""

    multiplier: int | Array
    shift: int | Array
    rounding: Rounding
    double_rounding_shift: int = 0
    """Double rounding acts as if the values had been shifted left by this much."""

    def __call__(self, values: Array) -> Array:
        multiplier, shift = self.multiplier, self.shift
        largest = multiplier if isinstance(multiplier, int) else int(multiplier.max())
        if isinstance(multiplier, int) and isinstance(shift, int) and (multiplier, shift) == (1, 0):
            return values
        longest_shift = shift if isinstance(shift, int) else int(shift.max())
        if magnitude(values) * largest < _SAFE_PRODUCT and longest_shift < 63:
            return self._rounded(values * multiplier, shift)
        # Use Python's unbounded integers. Every output saturates long before the clip below.
        product = values.astype(object) * np.asarray(multiplier, object)
        exact = self._rounded(product, np.asarray(shift, object))
        return np.clip(exact, -_SAFE_PRODUCT, _SAFE_PRODUCT).astype(np.int64)

    def _rounded(self, product: Array, shift: int | Array) -> Array:
        half = (1 << shift) >> 1
        match self.rounding:
            case Rounding.NATURAL:
                product = product + half
            case Rounding.AWAY_FROM_ZERO:
                product = product + half - ((product < 0) & (shift > 0))
            case Rounding.TOWARD_ZERO:
                product = np.where(product < 0, product + ((1 << shift) - 1), product)
            case Rounding.DOUBLE | Rounding.DOUBLE_UPWARD:
                first_shift = 31 - self.double_rounding_shift
                first_half = (shift > first_shift) * ((1 << first_shift) >> 1)
                goes_down = (product < 0) & (self.rounding is Rounding.DOUBLE)
                product = product + half + np.where(goes_down, -first_half, first_half)
        return product >> shift
