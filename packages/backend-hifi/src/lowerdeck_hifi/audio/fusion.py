"""Fuses what follows a Fourier transform into it: the power, the mel bands and the logarithm.

The kernel then works a frame at a time, and the arena holds neither the frames nor their spectra.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from lowerdeck.backend import Compilation, Floats
from lowerdeck.ir import Builder, Node, Op, Trait, Value, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite, rewrite_call, uniform
from lowerdeck_hifi.audio import operators
from lowerdeck_hifi.audio.decompositions import from_rows, has_kernel, is_forward_from_real, stft_of

_MOVES = (ops.reshape, ops.transpose, ops.slice)
_BASES = {"log2": 2, "log10": 10}
_LARGEST_SHARE = 0.35
"""A matrix with a larger share of weights inside its bands runs faster whole, in nnlib."""
_SHORTEST_ENVELOPE = 1024
_LONGEST_PERIOD = 4096


@dataclass
class _Path:
    """A value as max(gain * x, floor) + offset, where x is `source` after some moves."""

    source: Value
    moves: list[Node] = field(default_factory=list)
    gain: float = 1.0
    floor: float = -math.inf
    offset: float = 0.0

    @staticmethod
    def to(x: Value, *steps: Op) -> "_Path":
        """Follow a value with one user back through moves, positive factors and `steps`."""
        path = _Path(x)
        while (node := path.source.made_by(*_MOVES, ops.mul, ops.div, *steps)) and path._take(node):
            path.source = node.inputs[0]
        return path

    def _take(self, node: Node) -> bool:
        if not node.output.only_user:
            return False
        if node.op in _MOVES:
            self.moves.insert(0, node)
            return True
        if node.op is ops.clamp:
            if node.attrs.high is None:
                self.floor = max(self.floor, self.gain * node.attrs.low)
            return node.attrs.high is None
        number = uniform(node.inputs[1]) or 0
        if not 0 < number < math.inf or node.inputs[0].shape != node.output.shape:
            return False
        if node.op is ops.add:
            self.floor -= self.gain * number
            self.offset += self.gain * number
        else:
            self.gain *= number if node.op is ops.mul else 1 / number
        return True

    def moved(self, b: Builder, x: Value) -> Value:
        """Apply the moves to another value of the source's shape."""
        for node in self.moves:
            x = b.like(node, x)
        return x

    def spectrogram(self) -> Node | None:
        """Return the `stft` that gives levels to this path alone, if it takes no logarithm."""
        node = self.source.made_by(operators.stft)
        is_open = node and node.attrs.result != "complex" and not node.attrs.log
        return node if is_open and self.source.only_user else None


def _extended(b: Builder, stft: Node, gain: float, *bands: Value, **changes: Any) -> Value:
    """Build an `stft` again with its levels multiplied by `gain`, and with more work fused."""
    signals, window, *own = stft.inputs
    b.inherit(stft)
    window = b.mul(window, math.sqrt(gain) if stft.attrs.result == "power" else gain)
    return b.like(stft, signals, window, *own, *bands, **changes)


def _squared(x: Value) -> Value | None:
    node = x.made_by(ops.mul)
    return node.inputs[0] if node and x.only_user and node.inputs[0] is node.inputs[1] else None


def _follows_transform(x: Value) -> bool:
    """Return whether a value is computed from a transform by elementwise operators and moves."""
    pending, seen = [x], {x}
    while pending:
        node = pending.pop().producer
        if node and node.op in (ops.fourier, operators.stft):
            return True
        if node and node.op.traits & (Trait.ELEMENTWISE | Trait.MOVEMENT):
            pending += [each for each in node.inputs if each not in seen]
            seen.update(node.inputs)
    return False


@rewrite(ops.sum)
def _unstack_parts(b: Builder, node: Node) -> Replacement:
    """Write `view_as_real(z).square().sum(-1)` as the sum of two squares, as `abs` does."""
    pairs = _squared(node.inputs[0])
    joined = pairs and pairs.only_user and pairs.made_by(ops.concat)
    if not joined or node.attrs.axes != (joined.attrs.axis,) or len(joined.inputs) != 2:
        return None
    real, imag = joined.inputs
    if not real.shape == imag.shape == node.output.shape or not _follows_transform(real):
        return None
    return b.add(b.mul(real, real), b.mul(imag, imag))


@rewrite(ops.add)
def _fuse_power(b: Builder, node: Node) -> Replacement:
    """Compute the sum of the squares of a real signal's two parts in its `stft`."""
    first, second = (_Path.to(part) if (part := _squared(x)) else None for x in node.inputs)
    fourier = first and first.source.made_by(ops.fourier)
    if not (first and second and fourier) or {first.source, second.source} != {*fourier.outputs}:
        return None
    steps = [(x.gain, [(move.op, move.attrs.key()) for move in x.moves]) for x in (first, second)]
    is_alone = all(part.only_user for part in fourier.outputs)
    if steps[0] != steps[1] or not (is_alone and is_forward_from_real(fourier)):
        return None
    if not has_kernel(fourier):
        return None
    b.inherit(fourier)
    return first.moved(b, from_rows(b, fourier, stft_of(b, fourier, "power", first.gain)))


@rewrite(ops.sqrt)
def _fuse_root(b: Builder, node: Node) -> Replacement:
    path = _Path.to(node.inputs[0])
    stft = path.spectrogram()
    if not stft or stft.attrs.result != "power" or len(stft.inputs) > 2:
        return None
    return path.moved(b, _extended(b, stft, path.gain, result="magnitude"))


def _as_bands(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the weights and the spans of a matrix [bands, bins], if it is mostly zero."""
    is_used, bins = (matrix != 0).byte(), torch.arange(matrix.shape[1])
    starts = is_used.argmax(1, keepdim=True)
    # A band without weights keeps one zero, so that a NaN still reaches it.
    stops = (is_used * bins).amax(1, keepdim=True) + 1
    weights = matrix[(bins >= starts) & (bins < stops)]
    if len(weights) > _LARGEST_SHARE * matrix.numel():
        return None
    return weights, torch.cat([starts, stops - starts], 1).int()


def _bands_in_stft(b: Builder, path: _Path, weights: Value, spans: Tensor) -> Value | None:
    """Sum the rows at the end of a path into bands inside its `stft`, if those rows are frames."""
    stft = path.spectrogram()
    if not stft or len(stft.inputs) > 2:
        return None
    rows, bins = stft.output.type.max_shape
    positions = path.moved(b, b.constant(torch.arange(rows * bins).view(rows, bins))).data
    assert positions is not None
    outer, positions = positions.shape[:-1], positions.reshape(-1, positions.shape[-1])
    frames, first = positions[:, 0] // bins, int(positions[0, 0]) % bins
    in_order = frames[:, None] * bins + first + torch.arange(positions.shape[1])
    if first + positions.shape[1] > bins or not torch.equal(positions, in_order):
        return None
    spans = spans + torch.tensor([first, 0], dtype=spans.dtype)
    used = int(spans.sum(1).max())
    sums = _extended(b, stft, path.gain, weights, b.constant(spans), bins=used)
    return b.reshape(_rows(b, sums, frames), (*outer, len(spans)))


def _rows(b: Builder, x: Value, indices: Tensor) -> Value:
    """Take rows of a matrix, by a slice if they are the first few of each of several groups."""
    count, width = x.type.max_shape
    kept = int((indices == indices[0] + torch.arange(len(indices))).cumprod(0).sum())
    groups = len(indices) // kept
    if count % groups == 0:
        grouped = torch.arange(count).view(groups, -1)[:, int(indices[0]) :][:, :kept]
        if torch.equal(grouped.flatten(), indices):
            whole = b.reshape(x, (groups, count // groups, width))
            return b.narrow(whole, 1, int(indices[0]), kept)
    return b.take(x, b.constant(indices), axis=0)


def _sum_bands(b: Builder, node: Node, may_stand_alone: bool) -> Replacement:
    """Compute the product of a spectrum with a matrix that is mostly zero from its bands alone."""
    is_linear, shape = node.op is ops.linear, node.output.shape
    x, matrix = node.inputs[:2] if is_linear else node.inputs[::-1]
    if matrix.data is None or math.prod(matrix.shape[:-2]) != 1 or not has_kernel(node):
        return None
    if not matrix.data.numel() or not _follows_transform(x):
        return None
    if not (found := _as_bands(matrix.data.reshape(matrix.data.shape[-2:]))):
        return None
    weights, last = Value.constant(found[0], matrix.name), len(shape) - 1
    is_swapped = not is_linear and not node.attrs.transpose_b
    path = _Path.to(x)
    rows = b.swap_axes(x, last - 1, last) if is_swapped else x
    if is_swapped:
        assert rows.producer
        path.moves.append(rows.producer)
    sums = _bands_in_stft(b, path, weights, found[1])
    if not sums and may_stand_alone:
        sums = b.apply(operators.band_sums, rows, weights, b.constant(found[1]))
    if not sums:
        return None
    b.inherit(node)
    if not is_linear:
        return b.swap_axes(sums, last - 1, last)
    return sums if uniform(node.inputs[2]) == 0 else b.add(sums, node.inputs[2])


@rewrite(ops.linear, ops.matmul)
def _bands_in_float(b: Builder, node: Node) -> Replacement:
    return _sum_bands(b, node, may_stand_alone=True)


@rewrite(ops.linear, ops.matmul)
def _bands_in_integers(b: Builder, node: Node) -> Replacement:
    return _sum_bands(b, node, may_stand_alone=False)


def _log_in_stft(b: Builder, x: Value, factor: float, offset: float = 0.0) -> Replacement:
    """Compute factor * ln(x + offset) inside the `stft` that gives x, if there is one."""
    path = _Path.to(x, ops.add, ops.clamp)
    stft = path.spectrogram()
    if not stft or any(w.data is not None and w.data.min() < 0 for w in stft.inputs[2:3]):
        return None
    log = max(path.floor, 0.0), path.offset + offset, factor
    return path.moved(b, _extended(b, stft, path.gain, log=log))


@rewrite(ops.log)
def _fuse_log(b: Builder, node: Node) -> Replacement:
    return _log_in_stft(b, node.inputs[0], 1.0)


@rewrite_call(*_BASES, "log1p")
def _fuse_other_logs(b: Builder, node: Node, x: Value) -> Replacement:
    base = _BASES.get(node.attrs.overload.overloadpacket.__name__)
    return _log_in_stft(b, x, 1 / math.log(base)) if base else _log_in_stft(b, x, 1.0, 1.0)


def _periodic_middle(data: Tensor) -> tuple[int, int, int] | None:
    """Return the start, the count and the length of the periods that fill most of a vector."""
    middle = len(data) // 2
    candidates = data[middle + 1 :][: min(_LONGEST_PERIOD, len(data) // 8)] == data[middle]
    for period in (candidates.nonzero().flatten() + 1).tolist():
        breaks = (data[period:] != data[:-period]).nonzero().flatten()
        before, after = breaks[breaks < middle], breaks[breaks >= middle]
        start = int(before[-1]) + 1 if len(before) else 0
        stop = int(after[0]) + period if len(after) else len(data)
        if stop - start > middle + period:
            return start, (stop - start) // period, period
    return None


@rewrite(ops.mul, ops.div)
def _repeat_envelope(b: Builder, node: Node) -> Replacement:
    """Store one period of the envelope by which `istft` divides, and not a number per sample."""
    (x, envelope), last = node.inputs, node.output.rank - 1
    length = envelope.type.max_elements
    if envelope.data is None or length < _SHORTEST_ENVELOPE or not has_kernel(node):
        return None
    if not length == envelope.shape[-1] == x.shape[-1] or not _follows_transform(x):
        return None
    if not (found := _periodic_middle(envelope.data.flatten())):
        return None
    start, count, period = found
    stop = start + count * period
    head, tail = (
        b.like(node, *(b.narrow(each, last, first, size) for each in node.inputs))
        for first, size in ((0, start), (stop, length - stop))
    )
    periods = b.reshape(b.narrow(x, last, start, stop - start), (*x.shape[:-1], count, period))
    body = b.like(node, periods, b.narrow(envelope, last, start, period))
    return b.concat(head, b.flatten(body, last), tail, axis=last)


def fuse_transforms(compilation: Compilation) -> None:
    """Fuse each transform with what follows it.

    A logarithm is fused only in a model without floats, since 16 bits cannot hold the range of the
    levels before it. In float, nnlib's is faster.
    """
    scheme = compilation.scheme
    if scheme and scheme.policy.floats is not Floats.NATIVE:
        last_steps = [_bands_in_integers, _fuse_log, _fuse_other_logs]
    else:
        last_steps = [_bands_in_float]
    for graph in compilation.module.graphs:
        if any(node.op is ops.fourier for node in graph):
            apply_rewrites(graph, [_repeat_envelope])
            apply_rewrites(graph, [_unstack_parts, _fuse_power, _fuse_root, *last_steps])
