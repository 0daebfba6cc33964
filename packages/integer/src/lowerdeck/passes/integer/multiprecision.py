"""Multiple-precision integer arithmetic, in int32 operators that never overflow.

A number is a list of limbs: int32 tensors that are its digits in base 2^16, the least significant
first. Only sums, products, minima, maxima and rounding shifts are used, which every integer target
has.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Value, with_size
from lowerdeck.passes import value_range

BITS = 16
BASE = 1 << BITS
MOST_TERMS = 1 << 14
"""This many digits can be added up in one limb, with room for a carry."""

_HALF = BASE // 2
_LEAST_INT32 = -(1 << 31)


@dataclass(frozen=True)
class Limb:
    """An int32 tensor with bounds on its elements."""

    b: Builder
    value: Value
    low: int
    high: int

    def __post_init__(self) -> None:
        assert _LEAST_INT32 <= self.low <= self.high < -_LEAST_INT32

    @staticmethod
    def of(b: Builder, value: Value, low: int = _LEAST_INT32, high: int = ~_LEAST_INT32) -> Limb:
        """Wrap an int32 value. A constant gets exact bounds, so that work on zeros is skipped."""
        if value.is_constant:
            low, high = map(int, value_range(value))
        return Limb(b, value, low, high)

    @staticmethod
    def number(b: Builder, number: int) -> Limb:
        return Limb.of(b, b.tensor(number, torch.int32))

    def _is(self, number: int) -> bool:
        return self.low == self.high == number

    def __add__(self, other: Limb) -> Limb:
        if self._is(0) or other._is(0):
            return other if self._is(0) else self
        total = self.b.add(self.value, other.value)
        return Limb.of(self.b, total, self.low + other.low, self.high + other.high)

    def __sub__(self, other: Limb) -> Limb:
        if other._is(0):
            return self
        difference = self.b.sub(self.value, other.value)
        return Limb.of(self.b, difference, self.low - other.high, self.high - other.low)

    def __mul__(self, other: Limb) -> Limb:
        if self._is(0) or other._is(1):
            return self
        if other._is(0):
            return other
        corners = [x * y for x in (self.low, self.high) for y in (other.low, other.high)]
        return Limb.of(self.b, self.b.mul(self.value, other.value), min(corners), max(corners))

    def shifted_up(self) -> Limb:
        return self * Limb.number(self.b, BASE)

    def split(self, least: int = 0) -> tuple[Limb, Limb]:
        """Split the limb into a 16-bit digit from `least` up (0 or -2^15), and a carry."""
        b, x = self.b, self.value
        if least <= self.low and self.high < least + BASE:
            return self, Limb.number(b, 0)
        if not least:
            # The shift rounds to the nearest, so taking off a half makes it round down.
            floor = _LEAST_INT32 + _HALF
            x = b.sub(b.maximum(x, floor) if self.low < floor else x, _HALF)
        bounds = ((bound - least) >> BITS for bound in (self.low, self.high))
        carry = Limb.of(b, b.shift_right(x, BITS), *bounds)
        digit = b.sub(self.value, carry.shifted_up().value)
        return Limb.of(b, digit, least, least + BASE - 1), carry


@dataclass(frozen=True)
class Digits:
    """An integer tensor whose limbs lie in [0, 2^16), except that the last is a signed int16.

    The limbs broadcast against each other. Arithmetic gives as many limbs as its result needs.
    """

    b: Builder
    limbs: Sequence[Limb]
    low: int
    high: int

    @staticmethod
    def of(b: Builder, limbs: Sequence[Limb], low: int, high: int) -> Digits:
        """Propagate carries between limbs, and drop the digits that the bounds do not need."""
        count = max(low, ~low, high, ~high).bit_length() // BITS + 1
        zero, digits = Limb.number(b, 0), []
        carry = zero
        for index in range(count):
            total = (limbs[index] if index < len(limbs) else zero) + carry
            digit, carry = total.split(-_HALF if index == count - 1 else 0)
            digits.append(digit)
        return Digits(b, digits, low, high)

    @staticmethod
    def constant(b: Builder, numbers: Sequence[int], shape: Sequence[int]) -> Digits:
        """Build a constant from Python integers, which may have more than 64 bits."""
        count = max(map(abs, numbers)).bit_length() // BITS + 1
        columns = ([x >> BITS * index & BASE - 1 for x in numbers] for index in range(count))
        limbs = [Limb.of(b, b.reshape(b.constant(each, torch.int32), shape)) for each in columns]
        return Digits.of(b, limbs, min(numbers), max(numbers))

    @staticmethod
    def from_words(b: Builder, words: Sequence[Value], low: int, high: int) -> Digits:
        """Build a number from an int32, or from the lower and the upper word of an int64."""
        limbs = [half for word in words for half in Limb.of(b, word).split()]
        if len(words) > 1:
            limbs[1] = limbs[1].split()[0]
        return Digits.of(b, limbs, low, high)

    @staticmethod
    def from_float(b: Builder, x: Value, low: int, high: int) -> Digits:
        """Convert a float32 exactly, rounding towards zero."""
        x = b.clamp(x, float(low), float(high))
        rest, limbs = b.where(b.less(x, 0.0), b.ceil(x), b.floor(x)), list[Limb]()
        for _ in range(64 // BITS):
            above = b.floor(b.mul(rest, 1 / BASE))
            digit = b.cast(b.sub(rest, b.mul(above, float(BASE))), torch.int32)
            rest, limbs = above, [*limbs, Limb.of(b, digit, 0, BASE - 1)]
        return Digits.of(b, limbs, low, high)

    def within(self, low: int, high: int) -> Digits:
        """Return the number with new bounds. Given a type's limits, it wraps around to fit."""
        return Digits.of(self.b, self.limbs, low, high)

    def words(self) -> tuple[Value, Value]:
        """Return the lower and the upper int32 of the number's least significant 64 bits."""
        limbs = self.within(-(1 << 63), (1 << 63) - 1).limbs
        lower = limbs[1].split(-_HALF)[0].shifted_up() + limbs[0]
        return lower.value, (limbs[3].shifted_up() + limbs[2]).value

    def saturated(self) -> Value:
        """Return the number as an int32, or where it is too large, at least 2^30 with its sign."""
        b, total = self.b, self.limbs[-1].value
        for count, limb in enumerate(reversed(self.limbs[:-1])):
            total = b.clamp(total, -_HALF, _HALF - 1) if count else total
            total = b.add(b.mul(total, BASE), limb.value)
        return total

    def is_negative(self) -> Value:
        return self.b.less(self.limbs[-1].value, 0)

    def to_float(self) -> Value:
        b, total = self.b, self.b.cast(self.limbs[-1].value, torch.float32)
        for limb in reversed(self.limbs[:-1]):
            total = b.add(b.mul(total, float(BASE)), b.cast(limb.value, torch.float32))
        return total

    def _pairs(self, other: Digits) -> list[tuple[Limb, Limb]]:
        zero = Limb.number(self.b, 0)
        return list(itertools.zip_longest(self.limbs, other.limbs, fillvalue=zero))

    def __add__(self, other: Digits) -> Digits:
        limbs = [left + right for left, right in self._pairs(other)]
        return Digits.of(self.b, limbs, self.low + other.low, self.high + other.high)

    def __sub__(self, other: Digits) -> Digits:
        limbs = [left - right for left, right in self._pairs(other)]
        return Digits.of(self.b, limbs, self.low - other.high, self.high - other.low)

    def __neg__(self) -> Digits:
        return Digits.constant(self.b, [0], ()) - self

    def __mul__(self, other: Digits) -> Digits:
        # The product of two digits fits in int32 only if one of them is signed.
        carry, factors = Limb.number(self.b, 0), []
        for limb in other.limbs[:-1]:
            factor, carry = (limb + carry).split(-_HALF)
            factors.append(factor)
        factors.append(other.limbs[-1] + carry)
        columns = [Limb.number(self.b, 0)] * (len(self.limbs) + len(factors))
        for (i, limb), (j, factor) in itertools.product(enumerate(self.limbs), enumerate(factors)):
            digit, carry = (limb * factor).split()
            columns[i + j] += digit
            columns[i + j + 1] += carry
        corners = [x * y for x in (self.low, self.high) for y in (other.low, other.high)]
        return Digits.of(self.b, columns, min(corners), max(corners))

    def floor_divided(self, divisors: torch.Tensor) -> Digits:
        """Divide by non-zero constants and round down, by multiplying with their reciprocals.

        A reciprocal that is rounded up, and has as many fraction bits as dividend and divisor have
        together, gives the exact quotient of any dividend that is not negative.
        """

        def constant(each: Callable[[int], int]) -> Digits:
            numbers = [each(divisor) for divisor in divisors.flatten().tolist()]
            return Digits.constant(self.b, numbers, divisors.shape)

        x = self if (divisors > 0).all() else self * constant(lambda d: 1 if d > 0 else -1)
        deficit = max(-x.low, 0)
        x += constant(lambda d: -(-deficit // abs(d)) * abs(d))
        bits = x.high.bit_length() + constant(abs).high.bit_length()
        fraction_digits = -(-bits // BITS)
        scaled = x * constant(lambda d: -(-(BASE**fraction_digits) // abs(d)))
        bounds = (bound >> BITS * fraction_digits for bound in (scaled.low, scaled.high))
        quotient = Digits.of(self.b, scaled.limbs[fraction_digits:], *bounds)
        return quotient - constant(lambda d: -(-deficit // abs(d)))

    def summed(self, count: int, add_up: Callable[[Value], Value]) -> Digits:
        """Apply `add_up`, which sums at most `count` elements, to each limb, and carry."""
        assert count <= MOST_TERMS

        def bounds(x: Limb | Digits) -> tuple[int, int]:
            return min(x.low, 0) * count, max(x.high, 0) * count

        limbs = [Limb.of(self.b, add_up(limb.value), *bounds(limb)) for limb in self.limbs]
        return Digits.of(self.b, limbs, *bounds(self))

    def total(self, shape: tuple[int, ...], axis: int) -> Digits:
        """Sum along one axis of a tensor of this shape, `MOST_TERMS` elements at a time."""
        b, length = self.b, shape[axis]
        count = min(length, MOST_TERMS)
        blocks = -(-length // count)

        def add_up(x: Value) -> Value:
            x = b.pad_axis(b.broadcast(x, shape), axis, 0, blocks * count - length)
            if blocks == 1:
                return b.sum(x, axes=[axis])
            x = b.reshape(x, with_size(shape, axis, blocks, count))
            return b.squeeze(b.sum(x, axes=[axis + 1]), axis + 1)

        sums = self.summed(count, add_up)
        return (
            sums if blocks == 1 else sums.total((*shape[:axis], blocks, *shape[axis + 1 :]), axis)
        )

    def peak(self, shape: tuple[int, ...], axes: Sequence[int]) -> tuple[Digits, Value]:
        """Return the maximum over axes of a tensor of this shape, and a mask of its positions."""
        b, is_peak, limbs = self.b, None, list[Limb]()
        for limb in reversed(self.limbs):
            x = b.broadcast(limb.value, shape)
            x = b.where(is_peak, x, -1) if is_peak else x
            best = b.amax(x, axes=axes)
            is_peak = b.equal(x, best)
            limbs.insert(0, Limb.of(b, best, limb.low, limb.high))
        assert is_peak
        return Digits(b, limbs, self.low, self.high), is_peak
