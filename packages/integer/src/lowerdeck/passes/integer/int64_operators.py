"""Exact int32 implementations of operators on integers that may not fit in int32."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from lowerdeck.ir import Builder, Node, Op, Value, ops
from lowerdeck.passes import fits, value_range
from lowerdeck.passes.integer.indices import SMALL, is_small
from lowerdeck.passes.integer.multiprecision import MOST_TERMS, Digits

_MOVEMENTS = (ops.reshape, ops.transpose, ops.broadcast, ops.slice, ops.concat, ops.pad)
_LOOKUPS = (ops.take, ops.put)


@dataclass(frozen=True)
class SplitInteger:
    """An integer tensor between `low` and `high`, split into int32 tensors.

    It has three representations: `words`, `digits` and `saturated`. It is constructed with some of
    them, and computes the others on demand.
    """

    b: Builder
    low: int
    high: int
    given_words: tuple[Value, ...] = ()
    """The lower 32 bits, followed by the upper 32 unless the lower ones hold every element."""
    given_digits: Digits | None = None
    given_saturated: Value | None = None

    @staticmethod
    def of(digits: Digits) -> SplitInteger:
        return SplitInteger(digits.b, digits.low, digits.high, given_digits=digits)

    @staticmethod
    def constant(b: Builder, number: int) -> SplitInteger:
        return SplitInteger.of(Digits.constant(b, [number], ()))

    def within(self, low: int, high: int) -> SplitInteger:
        """Return the tensor with new bounds. Given a type's limits, it wraps around to fit."""
        digits = self.given_digits and self.given_digits.within(low, high)
        return replace(self, low=low, high=high, given_digits=digits)

    @property
    def digits(self) -> Digits:
        if not self.given_digits:
            return Digits.from_words(self.b, self.given_words, self.low, self.high)
        limbs = [replace(limb, b=self.b) for limb in self.given_digits.limbs]
        return Digits(self.b, limbs, self.low, self.high)

    @property
    def words(self) -> tuple[Value, Value]:
        if not self.given_words:
            return self.digits.words()
        lower, *upper = self.given_words
        return lower, upper[0] if upper else sign_word(self.b, lower)

    @property
    def saturated(self) -> Value:
        """The tensor as int32: exact for small elements, and else large with the same sign."""
        if self.given_saturated:
            return self.given_saturated
        if len(self.given_words) < 2:
            return self.given_words[0] if self.given_words else self.digits.saturated()
        b, (lower, upper) = self.b, self.given_words
        excess = b.sub(b.clamp(upper, -2, 1), sign_word(b, lower))
        return b.add(b.clamp(lower, -SMALL, SMALL), b.mul(excess, 2 * SMALL))

    @property
    def is_small(self) -> bool:
        return is_small((self.low, self.high))


def sign_word(b: Builder, lower: Value) -> Value:
    """Return the upper word of a number that fits in its lower word: 0, or -1 if it is negative."""
    return b.clamp(lower, -1, 0)


def may_exceed_int32(x: Value) -> bool:
    """Return whether a value is an int64 that is not proved to fit in int32."""
    return x.dtype == torch.int64 and not fits(x, torch.int32)


def can_emulate(node: Node) -> bool:
    """Return whether `emulate` can compute a node in int32."""
    values = *node.inputs, *node.outputs
    if not all(x.type.is_static and x.type.max_elements for x in values):
        return False
    if node.op in _LOOKUPS:
        return not may_exceed_int32(node.inputs[1])
    if node.op is ops.cumsum:
        length: int = node.output.type.max_shape[node.attrs.axis]
        return length <= MOST_TERMS
    if node.op in (ops.floor_div, ops.remainder) and any(map(may_exceed_int32, node.inputs)):
        divisors = node.inputs[1].data
        return divisors is not None and bool(divisors.all())
    if node.op is ops.cast:
        floats = {x.dtype for x in values if x.dtype.is_floating_point}
        return floats <= {torch.float32, torch.float16} and not any(x.quant for x in values)
    return node.op in _EMULATIONS


Read = Callable[[Value], SplitInteger]


def emulate(b: Builder, node: Node, read: Read) -> SplitInteger | Value:
    """Compute a node's exact result in int32. A plain `Value` may still have to be broadcast.

    `read` splits an integer operand into int32 tensors.
    """
    return _EMULATIONS[node.op](b, node, read)


def _move(b: Builder, node: Node, read: Read) -> SplitInteger:
    """Apply a movement operator to the lower and to the upper words separately."""

    def moved(word: int) -> Value:
        operands = [
            x if node.op in _LOOKUPS and index == 1 else b.broadcast(read(x).words[word], x.shape)
            for index, x in enumerate(node.inputs)
        ]
        if node.op is not ops.pad:
            return b.like(node, *operands)
        fill = torch.tensor([int(node.attrs.value)]).view(torch.int32)
        return b.like(node, *operands, value=int(fill[word]))

    low, high = map(int, value_range(node.output))
    return SplitInteger(b, low, high, (moved(0), moved(1)))


def _chosen(condition: Value, chosen: SplitInteger, other: SplitInteger) -> SplitInteger:
    b = chosen.b
    words = tuple(b.where(condition, *pair) for pair in zip(chosen.words, other.words, strict=True))
    return SplitInteger(b, min(chosen.low, other.low), max(chosen.high, other.high), words)


def _less(left: SplitInteger, right: SplitInteger) -> Value:
    if left.is_small or right.is_small:
        return left.b.less(left.saturated, right.saturated)
    return (left.digits - right.digits).is_negative()


def _equal(left: SplitInteger, right: SplitInteger) -> Value:
    b = left.b
    if left.is_small or right.is_small:
        return b.equal(left.saturated, right.saturated)
    return b.logical_and(*map(b.equal, left.words, right.words))


def _maximum(left: SplitInteger, right: SplitInteger) -> SplitInteger:
    return _chosen(_less(left, right), right, left)


def _minimum(left: SplitInteger, right: SplitInteger) -> SplitInteger:
    return _chosen(_less(left, right), left, right)


def _clamp(b: Builder, node: Node, read: Read) -> SplitInteger | Value:
    x = read(node.inputs[0])
    low, high = map(int, value_range(node.output))
    if is_small((low, high)):
        return b.clamp(x.saturated, low, high)
    x = _maximum(x, SplitInteger.constant(b, low)) if x.low < low else x
    return _minimum(x, SplitInteger.constant(b, high)) if x.high > high else x


def _abs(x: SplitInteger) -> SplitInteger:
    return _chosen(x.b.less(x.saturated, 0), SplitInteger.of(-x.digits), x)


def _cast(b: Builder, node: Node, read: Read) -> SplitInteger | Value:
    (source,), dtype = node.inputs, node.output.dtype
    if source.dtype.is_floating_point:
        floats = b.cast(source, torch.float32)
        low, high = map(int, value_range(node.output))
        saturated = b.cast(b.clamp(floats, -float(SMALL), float(SMALL)), torch.int32)
        return SplitInteger(b, low, high, (), Digits.from_float(b, floats, low, high), saturated)
    x = read(source)
    if dtype == torch.bool:
        return b.not_equal(x.saturated, 0)
    return x.digits.to_float() if dtype.is_floating_point else x.words[0]


def _divide(b: Builder, node: Node, read: Read) -> SplitInteger:
    (x, divisor), divisors = map(read, node.inputs), node.inputs[1].data
    if any(map(may_exceed_int32, node.inputs)):
        assert divisors is not None
        quotient = x.digits.floor_divided(divisors)
        is_quotient = node.op is ops.floor_div
        return SplitInteger.of(quotient if is_quotient else x.digits - quotient * divisor.digits)
    # The only quotient of int32s that does not fit in int32 is -2^31 / -1.
    is_negation = b.equal(divisor.words[0], -1)
    plain = b.floor_div(x.words[0], b.where(is_negation, 1, divisor.words[0]))
    return _chosen(
        is_negation, SplitInteger.of(-x.digits), SplitInteger(b, -(2**31), 2**31 - 1, (plain,))
    )


def _sum(b: Builder, node: Node, read: Read) -> SplitInteger:
    (x,) = node.inputs
    digits, shape = read(x).digits, x.type.max_shape
    for axis in node.attrs.axes:
        digits, shape = digits.total(shape, axis), (*shape[:axis], 1, *shape[axis + 1 :])
    return SplitInteger.of(digits)


def _cumsum(b: Builder, node: Node, read: Read) -> SplitInteger:
    (x,) = node.inputs
    count = x.type.max_shape[node.attrs.axis]
    return SplitInteger.of(
        read(x).digits.summed(count, lambda y: b.like(node, b.broadcast(y, x.shape)))
    )


def _extreme(b: Builder, node: Node, read: Read) -> SplitInteger | Value:
    """Compute a maximum, a minimum or its index. A minimum is found as the maximum of -1 - x."""
    (x,), is_least = node.inputs, node.op in (ops.amin, ops.argmin)

    def ordered(digits: Digits) -> Digits:
        return SplitInteger.constant(b, -1).digits - digits if is_least else digits

    peak, is_peak = ordered(read(x).digits).peak(x.type.max_shape, node.attrs.axes)
    if node.op in (ops.amax, ops.amin):
        return SplitInteger.of(ordered(peak))
    return b.argmax(b.cast(is_peak, torch.int8), axes=node.attrs.axes)


_Emulation = Callable[[Builder, Node, Read], SplitInteger | Value]


def _of_operands(function: Callable[..., SplitInteger | Value]) -> _Emulation:
    return lambda b, node, read: function(*map(read, node.inputs))


_EMULATIONS: dict[Op, _Emulation] = {
    **dict.fromkeys((*_MOVEMENTS, *_LOOKUPS), _move),
    **dict.fromkeys((ops.amax, ops.amin, ops.argmax, ops.argmin), _extreme),
    **dict.fromkeys((ops.floor_div, ops.remainder), _divide),
    ops.add: _of_operands(lambda x, y: SplitInteger.of(x.digits + y.digits)),
    ops.sub: _of_operands(lambda x, y: SplitInteger.of(x.digits - y.digits)),
    ops.mul: _of_operands(lambda x, y: SplitInteger.of(x.digits * y.digits)),
    ops.neg: _of_operands(lambda x: SplitInteger.of(-x.digits)),
    ops.abs: _of_operands(_abs),
    ops.maximum: _of_operands(_maximum),
    ops.minimum: _of_operands(_minimum),
    ops.less: _of_operands(_less),
    ops.less_equal: _of_operands(lambda x, y: x.b.logical_not(_less(y, x))),
    ops.equal: _of_operands(_equal),
    ops.not_equal: _of_operands(lambda x, y: x.b.logical_not(_equal(x, y))),
    ops.where: lambda b, node, read: _chosen(node.inputs[0], *map(read, node.inputs[1:])),
    ops.clamp: _clamp,
    ops.cast: _cast,
    ops.sum: _sum,
    ops.cumsum: _cumsum,
}
