"""Lowerings of data movement as strided copies, for a target with no library."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from lowerdeck.backend import lowering
from lowerdeck.c_folder.emitter import Emitter
from lowerdeck.c_folder.kernels.axes import strides_of
from lowerdeck.c_folder.kernels.rules import NOTE
from lowerdeck.c_folder.kernels.sources import TYPE_CODES
from lowerdeck.c_folder.plan import Pointer
from lowerdeck.ir import Node, Value, ops


class _View(NamedTuple):
    """Evenly spaced elements of a tensor: the first one, and each axis's stride in elements."""

    start: Pointer
    strides: Sequence[int]

    def from_corner(self, corner: Sequence[int]) -> "_View":
        """Return the view that begins at the given position along each axis."""
        distance = sum(at * stride for at, stride in zip(corner, self.strides, strict=True))
        return _View(self.start.plus(distance), self.strides)


def _whole(out: Emitter, value: Value) -> _View:
    return _View(out.at(value), strides_of(value.type.max_shape))


def _result(out: Emitter, node: Node) -> _View:
    out.result(node)
    return _whole(out, node.output)


def _copy(out: Emitter, destination: _View, source: _View, shape: Sequence[int]) -> None:
    """Copy a view's elements. Axes that both views step through evenly are merged into one."""
    axes: list[tuple[int, int, int]] = []
    for size, written, read in zip(shape, destination.strides, source.strides, strict=True):
        if axes and axes[-1][1:] == (size * written, size * read):
            axes[-1] = axes[-1][0] * size, written, read
        elif size != 1:
            axes.append((size, written, read))
    (*loops, count), (*outer_written, written), (*outer_read, read) = zip(
        *axes or [(1, 1, 1)], strict=True
    )
    out.call(
        f"ld_copy_{TYPE_CODES[source.start.dtype]}",
        *(destination.start.moving(*outer_written), written),
        *(source.start.moving(*outer_read), read, count),
        loops=loops,
    )


@lowering(ops.transpose, note=NOTE)
def transpose(out: Emitter, node: Node) -> None:
    start, strides = _whole(out, node.inputs[0])
    source = _View(start, [strides[axis] for axis in node.attrs.order])
    _copy(out, _result(out, node), source, node.output.type.max_shape)


@lowering(ops.broadcast, note=NOTE)
def broadcast(out: Emitter, node: Node) -> None:
    _copy(out, _result(out, node), _whole(out, node.inputs[0]), node.output.type.max_shape)


@lowering(ops.slice, note=NOTE)
def slice_(out: Emitter, node: Node) -> None:
    start, strides = _whole(out, node.inputs[0]).from_corner(node.attrs.starts)
    source = _View(start, list(map(math.prod, zip(strides, node.attrs.steps, strict=True))))
    _copy(out, _result(out, node), source, node.output.type.max_shape)


@lowering(ops.concat, note=NOTE)
def concat(out: Emitter, node: Node) -> None:
    result, corner = _result(out, node), [0] * node.output.rank
    for x in node.inputs:
        _copy(out, result.from_corner(corner), _whole(out, x), x.type.max_shape)
        corner[node.attrs.axis] += x.type.max_shape[node.attrs.axis]


@lowering(ops.pad, note=NOTE)
def pad(out: Emitter, node: Node) -> None:
    (x,), result = node.inputs, _result(out, node)
    filler = out.constant(torch.tensor([node.attrs.value]).to(x.dtype), "padding")
    _copy(out, result, _View(filler, [0] * x.rank), node.output.type.max_shape)
    inner = result.from_corner([before for before, _ in node.attrs.padding])
    _copy(out, inner, _whole(out, x), x.type.max_shape)
