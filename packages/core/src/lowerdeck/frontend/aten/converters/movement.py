"""Copies, concatenation, repetition, flips and padding."""

from collections.abc import Sequence
from typing import Any

from lowerdeck.frontend.aten.registry import CallBuilder, axis_of, converts, decline_unless
from lowerdeck.ir import Builder, Dim, Value, dims
from lowerdeck.ir.ops.movement import with_size


@converts("clone", "_to_copy", "prims::convert_element_type")
def clone(b: CallBuilder, x: Value, *args: Any, **kwargs: Any) -> Value:
    return b.promote(x)


@converts("copy", "fill")
def copy(b: CallBuilder, x: Value, source: Any, non_blocking: bool = False) -> Value:
    return broadcast_assigned(b, b.promote(source), x.shape)


def broadcast_assigned(b: Builder, source: Value, shape: Sequence[Dim]) -> Value:
    """Broadcast a value as an assignment does, which also drops extra leading axes of size 1."""
    return b.broadcast(b.squeeze(source, *range(source.rank - len(shape))), shape)


@converts("cat", "concat", "concatenate")
def cat(b: CallBuilder, parts: Sequence[Value], axis: int) -> Value:
    # An empty vector may be joined to a tensor of any rank.
    kept = [b.promote(part) for part in parts if part.rank == b.result.rank]
    return b.concat(*kept, axis=axis % b.result.rank)


@converts("stack")
def stack(b: CallBuilder, parts: Sequence[Value], axis: int) -> Value:
    return b.stack(map(b.promote, parts), axis % b.result.rank)


@converts("repeat")
def repeat(b: CallBuilder, x: Value, counts: Sequence[Dim]) -> Value:
    x = b.with_rank(x, len(counts))
    for axis, count in enumerate(counts):
        if count != 1:
            copies = b.broadcast(
                b.unsqueeze(x, axis), with_size(x.shape, axis, count, x.shape[axis])
            )
            x = b.flatten(copies, axis, axis + 2)
    return x


def _reversed(b: Builder, x: Value, axis: int) -> Value:
    length = x.shape[axis]
    return x if length in (0, 1) else b.take(x, b.sub(length - 1, b.iota(size=length)), axis=axis)


@converts("flip")
def flip(b: CallBuilder, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = _reversed(b, x, axis_of(x, axis))
    return x


@converts("roll")
def roll(b: CallBuilder, x: Value, shifts: Sequence[Dim], axes: Sequence[int]) -> Value:
    decline_unless(x.rank and 0 not in x.shape)
    rolled = x if axes else b.flatten(x)
    for shift, signed_axis in zip(shifts, axes or [0], strict=True):
        axis = axis_of(rolled, signed_axis)
        length = rolled.shape[axis]
        # A selection may be empty.
        cut = -shift % (dims.maximum(length, 1) if dims.depends_on_data(length) else length)
        rolled = b.concat(
            b.narrow(rolled, axis, cut, length - cut), b.narrow(rolled, axis, 0, cut), axis=axis
        )
    return b.reshape(rolled, x.shape)


@converts("pad")
def pad(
    b: CallBuilder, x: Value, sides: Sequence[Dim], mode: str, value: float | None = None
) -> Value:
    padding: list[tuple[Dim, Dim]] = [(0, 0)] * (x.rank - len(sides) // 2)
    padding += reversed(list(zip(sides[::2], sides[1::2], strict=True)))
    decline_unless(mode == "constant" or all(dims.lower(side) >= 0 for side in sides))
    for axis, (before, after) in enumerate(padding):
        if mode == "constant":
            # Negative padding crops.
            start, stop = dims.maximum(-before, 0), x.shape[axis] + dims.minimum(after, 0)
            x = b.narrow(x, axis, start, stop - start)
        else:
            x = b.concat(*_with_margins(b, x, axis, before, after, mode), axis=axis)
    if mode != "constant":
        return x
    grown: Any = [tuple(dims.maximum(side, 0) for side in pair) for pair in padding]
    return b.pad(x, grown, 0 if value is None else value)


def _with_margins(
    b: Builder, x: Value, axis: int, before: Dim, after: Dim, mode: str
) -> Sequence[Value]:
    """Return the margin before `x`, `x` itself and the margin after it, for a padding mode."""
    length = x.shape[axis]

    def margin(size: Dim, is_far: bool) -> Value:
        if size == 0 or mode == "circular":
            return b.narrow(x, axis, 0 if is_far or size == 0 else length - size, size)
        if mode == "reflect":
            return _reversed(b, b.narrow(x, axis, length - 1 - size if is_far else 1, size), axis)
        return b.broadcast(
            b.narrow(x, axis, length - 1 if is_far else 0, 1), with_size(x.shape, axis, size)
        )

    return margin(before, is_far=False), x, margin(after, is_far=True)


@converts("constant_pad_nd")
def constant_pad(b: CallBuilder, x: Value, sides: Sequence[Dim], value: float) -> Value:
    return pad(b, x, sides, "constant", value)


@converts("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(b: CallBuilder, x: Value, sides: Sequence[Dim]) -> Value:
    return pad(b, x, sides, "reflect")


@converts("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(b: CallBuilder, x: Value, sides: Sequence[Dim]) -> Value:
    return pad(b, x, sides, "replicate")
