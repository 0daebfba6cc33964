"""Updates a streaming model's history in place, where a step would copy it two or three times.

The state grows to hold the whole window, which is the history and the new frames. If a step reads
most of the window, the frames shift along it. If not, it is a ring buffer, and only its positions
move.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowerdeck.backend import align, lowering
from lowerdeck.c_folder import Emitter
from lowerdeck.ir import Builder, Graph, Node, State, TensorType, Trait, Value, operator, ops
from lowerdeck_hifi.kernels import ALIGNMENT
from lowerdeck_hifi.streaming.layout import replace_state

_LEAST_RING_BYTES = 512
"""Shifting a smaller window costs less than the further call that a ring buffer needs."""
_MOST_SHARE_READ = 0.5


@operator(lambda line, frames, axis: line, Trait.MOVEMENT)
def shift_in(line: Tensor, frames: Tensor, *, axis: int) -> Tensor:
    """Append frames along an axis, and drop as many from its start."""
    return torch.cat([line, frames], axis).narrow(axis, frames.shape[axis], line.shape[axis])


@operator(lambda positions, step, size: positions)
def advance(positions: Tensor, *, step: int, size: int) -> Tensor:
    """Advance positions in a ring buffer."""
    return (positions + step) % size


@lowering(shift_in, note="Our own C, in place.")
def call_shift_in(out: Emitter, node: Node) -> None:
    line, frames = node.inputs
    rows, size = math.prod(line.type.max_shape[: node.attrs.axis]), line.type.max_bytes
    result = out.copy(out.result(node, over=[line]), out.at(line), size)
    pointers = result.cast(torch.int8), out.at(frames).cast(torch.int8)
    out.call("ld_shift_in", *pointers, rows, size // rows, frames.type.max_bytes // rows)


@lowering(advance, note="Our own C.")
def call_advance(out: Emitter, node: Node) -> None:
    (positions,), attrs = node.inputs, node.attrs
    result, count = out.result(node, over=[positions]), positions.type.max_elements
    out.call("ld_advance", result, out.at(positions), count, attrs.step, attrs.size)


class _Line(NamedTuple):
    """A state to which each step appends frames, and from which it drops as many."""

    state: Value
    window: Node
    """The `concat` of the history with the new frames."""
    trim: Node
    """The `slice` that drops the oldest frames: of the state before that, or of the window."""

    @property
    def axis(self) -> int:
        return int(self.window.attrs.axis)

    @property
    def frames(self) -> Value:
        return self.window.inputs[1]


def _stored(x: Value) -> Value:
    """Return the value that `x` reinterprets, if it alone reads it, and otherwise `x`."""
    view = x.made_by(ops.reinterpret)
    return view.inputs[0] if view and x.only_user else x


def _find_line(state: Value, update: Value) -> _Line | None:
    last = _stored(update).made_by(ops.slice, ops.concat)
    first = last and last.inputs[0].made_by(ops.concat if last.op is ops.slice else ops.slice)
    if not last or not first or _stored(first.inputs[0]) is not state or not state.only_user:
        return None
    line = _Line(state, *((first, last) if last.op is ops.slice else (last, first)))
    if len(line.window.inputs) != 2 or update.type != state.type or line.window.output.quant:
        return None
    if first is line.trim and not first.output.only_user:
        return None
    dropped = [0] * state.rank
    dropped[line.axis] = line.frames.type.max_shape[line.axis]
    is_trimmed = line.trim.attrs.starts == tuple(dropped) and set(line.trim.attrs.steps) == {1}
    return line if is_trimmed and line.frames is not first.inputs[0] else None


def _frames_read(line: _Line, user: Node) -> tuple[Node, list[int]] | None:
    """Return the `slice` or `take` that picks whole frames of the window for a user, and which."""
    shape = line.window.output.type.max_shape
    if user.op is ops.reshape and user.output.only_user:
        user = user.output.only_user
    if user.op not in (ops.slice, ops.take):
        return None
    source = user.inputs[0].type.max_shape
    if user.op is ops.take:
        axis, indices = user.attrs.axis, user.inputs[1].data
        read = [] if indices is None else indices.flatten().tolist()
    else:
        cut = [axis for axis, size in enumerate(source) if size != user.output.shape[axis]]
        if len(cut) != 1:
            return None
        axis, attrs = cut[0], user.attrs
        read = list(range(attrs.starts[axis], source[axis], attrs.steps[axis])[: attrs.sizes[axis]])
    is_time = source[axis] == shape[line.axis]
    is_time &= math.prod(source[:axis]) == math.prod(shape[: line.axis])
    return (user, read) if is_time and read and 0 <= min(read) <= max(read) < source[axis] else None


def _ring_reads(graph: Graph, line: _Line) -> list[tuple[Node, list[int]]] | None:
    """Return what a step reads of the window, if that is little enough for a ring buffer."""
    window, update = line.window.output, graph.updates[line.state]
    if update in graph.outputs or list(graph.updates.values()).count(update) > 1:
        return None
    if line.trim.inputs[0] is window and not line.trim.output.only_user:
        return None
    users = [x for x in window.users if x not in (line.trim, update.producer, graph.end)]
    reads = [each for user in users if (each := _frames_read(line, user))]
    share = sum(len(read) for _, read in reads) / window.type.max_shape[line.axis]
    is_worth_it = window.type.max_bytes >= _LEAST_RING_BYTES and share <= _MOST_SHARE_READ
    is_private = window is update or window not in graph.end.inputs
    return reads if len(reads) == len(users) and is_worth_it and is_private else None


def _as_ring(
    graph: Graph, line: _Line, ring: Value, reads: Sequence[tuple[Node, list[int]]]
) -> Value:
    """Make the reads use a ring buffer, and return it with the new frames written."""
    size, fresh = ring.type.max_shape[line.axis], line.frames.type.max_shape[line.axis]
    # One state holds where the frames go and where each read looks. Aligned parts need no copy.
    groups = [list(range(size - fresh, size)), *(read for _, read in reads)]
    padded = [each + [0] * (align(len(each), ALIGNMENT // 4) - len(each)) for each in groups]
    # The first step finds the ring one step further on than its initial value.
    initial = (torch.tensor([x for each in padded for x in each]) + fresh).int() % size
    positions = Value(TensorType.of(initial), name=f"{line.state.name}.positions")
    b, start = Builder.at(graph, line.window), len(padded[0])
    written = b.put(ring, b.narrow(positions, 0, 0, fresh), line.frames, axis=line.axis)
    for (reader, read), group in zip(reads, padded[1:], strict=True):
        b = Builder.at(graph, reader)
        taken = b.take(written, b.narrow(positions, 0, start, len(read)), axis=line.axis)
        graph.replace_uses(reader.output, b.reshape(taken, reader.output.shape))
        start += len(group)
    moved = Builder.at(graph, line.window, graph.end).apply(
        advance, positions, step=fresh, size=size
    )
    graph.states[positions] = State(f"{graph.states[line.state].name}.positions", initial)
    graph.set_results(graph.outputs, graph.updates | {positions: moved})
    return written


def update_in_place(graph: Graph) -> None:
    """Rewrite each history of a graph that is in plain integers and floats."""
    for old, held in list(graph.states.items()):
        update = graph.updates.get(old)
        if not update or not (line := _find_line(old, update)):
            continue
        shape, axis = line.window.output.type.max_shape, line.axis
        grown = shape[axis] - held.initial.shape[axis]
        initial = held.initial.new_zeros(shape)
        initial.narrow(axis, grown, held.initial.shape[axis]).copy_(held.initial)
        new = Value(old.type.with_shape(shape), name=old.name)
        reads, b = _ring_reads(graph, line), Builder.at(graph, line.window)
        stored = b.reinterpret(new, to=None) if new.quant else new
        if reads is None:
            window = b.apply(shift_in, stored, line.frames, axis=axis)
            graph.replace_uses(line.window.output, window)
        else:
            window = _as_ring(graph, line, stored, reads)
        update = b.reinterpret(window, to=new.quant) if new.quant else window
        replace_state(graph, old, new, State(held.name, initial), update)
