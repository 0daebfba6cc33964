"""Recognizes padding, framing and windowing ahead of a transform, however a model writes them.

It runs the operators that move and scale the samples on the samples' own positions. So the result
shows which sample each tap of each frame reads, and by what it is multiplied.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lowerdeck.ir import Value, ops
from lowerdeck_hifi.audio.operators import Framing

_MOVES = (ops.reshape, ops.transpose, ops.slice, ops.concat, ops.pad, ops.take)


class _Reads(NamedTuple):
    """Says of each element of a value which element of `source` it is, and times what."""

    source: Value
    positions: Tensor
    """Flat positions in the source, or -1 for a padded zero."""
    gains: Tensor


class Frames(NamedTuple):
    """Rows that are windowed frames of `source`, which is read as `signals` signals."""

    source: Value
    signals: int
    framing: Framing
    window: Tensor


def find_frames(x: Value) -> Frames:
    """Describe the rows of a static value as frames, cut from the earliest value possible.

    At worst that is the value itself, each of whose rows is a frame.
    """
    earlier: dict[Value, _Reads] = {}
    _trace(x, None, earlier)
    return next(filter(None, (_as_frames(_trace(x, source, {})) for source in earlier)))


def _trace(x: Value, stop: Value | None, known: dict[Value, _Reads]) -> _Reads:
    """Trace a value back as far as one source, or to `stop`. `known` fills in running order."""
    if x not in known:
        reads = None if x is stop else _through_producer(x, stop, known)
        if reads is None:
            positions = torch.arange(x.type.max_elements, dtype=torch.int32).view(x.type.max_shape)
            reads = _Reads(x, positions, torch.ones(()).expand(positions.shape))
        known[x] = reads
    return known[x]


def _through_producer(x: Value, stop: Value | None, known: dict[Value, _Reads]) -> _Reads | None:
    node = x.made_by(*_MOVES, ops.mul)
    if not node or not all(each.type.is_static for each in node.inputs):
        return None
    count = len(node.inputs) if node.op is ops.concat else 1
    data, constants = node.inputs[:count], [each.data for each in node.inputs[count:]]
    if any(each.is_constant for each in data) or any(each is None for each in constants):
        return None
    sources, positions, gains = zip(*(_trace(each, stop, known) for each in data), strict=True)
    attrs = vars(node.attrs)
    if len(set(sources)) > 1 or attrs.get("value"):
        return None
    scaled = node.op.reference(*gains, *constants, **attrs)
    if node.op is ops.mul:
        return _Reads(sources[0], positions[0].expand(scaled.shape), scaled)
    attrs = attrs | {"value": -1} if node.op is ops.pad else attrs
    return _Reads(sources[0], node.op.reference(*positions, *constants, **attrs), scaled)


def _as_frames(reads: _Reads) -> Frames | None:
    """Return the frames that read just these samples, if there are any."""
    *outer, length = reads.positions.shape
    positions, gains = reads.positions.reshape(-1, length), reads.gains.reshape(-1, length)
    is_read = positions >= 0
    if not is_read.any():
        return None
    taps = int(is_read.any(0).nonzero().max()) + 1
    window = gains.gather(0, is_read.byte().argmax(0, keepdim=True))[0]
    if not bool(((gains == window) | ~is_read).all()):
        return None
    total = reads.source.type.max_elements
    for signals in dict.fromkeys(math.prod(outer[:axis]) for axis in range(len(outer) + 1)):
        if total % signals:
            continue
        rows = positions[:, :taps].reshape(signals, -1, taps)
        if framing := _fit(rows, total // signals, length):
            return Frames(reads.source, signals, framing, window[:taps])
    return None


def _fit(positions: Tensor, samples: int, length: int) -> Framing | None:
    """Return the framing that reads the positions [signals, frames, taps], if there is one."""
    signals, frames, taps = positions.shape

    def start_of(frame: int) -> int:
        # The taps inside the signal agree on the start, and mirrored ones each give another.
        row = positions[0, min(frame, frames - 1)]
        starts = (row - torch.arange(taps))[row >= 0]
        return int(starts.mode().values) if len(starts) else 0

    middle = (frames - 1) // 2
    hop = start_of(middle + 1) - start_of(middle)
    offsets = samples * torch.arange(signals)[:, None, None]
    for reflects in (False, True):
        framing = Framing(frames, start_of(middle) - middle * hop, hop, length, reflects)
        own = framing.positions(samples, taps)
        is_inside = not reflects or 0 <= own.min() <= own.max() < samples
        if is_inside and bool((torch.where(own < 0, -1, own + offsets) == positions).all()):
            return framing
    return None
