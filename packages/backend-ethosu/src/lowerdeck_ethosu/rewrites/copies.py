"""Exact rewrites that copy or transpose data with the NPU's faster operations.

Vela runs a copy or a lone `rescale` as a pool, which gives half as many elements in a cycle as a
convolution does on U55, or as a product on U85.
"""

import math
from collections.abc import Callable

import torch

from lowerdeck.ir import Builder, Node, Trait, Value, ops
from lowerdeck.passes import Replacement, Rewrite, rewrite
from lowerdeck.passes.integer import Fixed, convolve, rescale
from lowerdeck_ethosu.rules import BRICK, LONGEST_AXIS

_MANY_ELEMENTS = 2048
_MANY_POSITIONS = 64
_MOST_PARTS = 15
"""A longer concatenation is an unrolled loop's, whose parts the emitter arranges."""
_MOST_PLANES = 4
_SHORTEST_RUN, _LONGEST_RUN = 4, 4096

Widening = Callable[[Builder, Value, int], Value]
"""Gives an int8 value, less a zero point, as the int32 result of an operation that a `rescale`
fuses into.
"""


def by_convolution(b: Builder, x: Value, zero_point: int) -> Value:
    """Widen an image with a depthwise convolution by 1, and a small or flat one with a product."""
    shape = x.type.max_shape
    is_image = x.rank == 4 and shape[0] == 1 and min(shape[1:3]) > 1
    if not is_image or math.prod(shape[1:3]) < _MANY_POSITIONS or max(shape) > LONGEST_AXIS:
        return by_product(b, x, zero_point)
    ones = torch.ones(shape[3], 1, 1, 1)
    return convolve(Fixed(b, x, 1.0, 255, zero_point), ones, groups=shape[3]).value


def by_product(b: Builder, x: Value, zero_point: int) -> Value:
    """Widen a tensor by multiplying it by 1."""
    return b.mul(rescale(b, x, 1.0, torch.int32, zero_point), 1)


def concat_by(widen: Widening) -> Rewrite:
    """Return the rewrite that has `widen` write the parts of a concatenation."""

    @rewrite(ops.concat)
    def write_parts_faster(b: Builder, node: Node) -> Replacement:
        """Write each part of a concatenation that Vela would copy or rescale with a pool."""
        shape = node.output.type.max_shape
        # A DMA copies a part that is one run of bytes, unless it is an image laid out in bricks.
        is_dense = len(shape) < 4 and math.prod(shape[: node.attrs.axis]) == 1
        if node.output.dtype != torch.int8 or is_dense or len(node.inputs) > _MOST_PARTS:
            return None

        def written(x: Value) -> Value:
            if x.is_constant or x.type.max_elements < _MANY_ELEMENTS:
                return x
            scaling = x.made_by(ops.rescale) if x.only_user else None
            if scaling and scaling.inputs[0].dtype == torch.int8:
                source, *scale = scaling.inputs
                wide = widen(b, source, scaling.attrs.input_zero_point)
                return b.like(scaling, wide, *scale, input_zero_point=0)
            return x if _is_written_in_place(x) else rescale(b, widen(b, x, 0), 1.0, torch.int8)

        parts = list(map(written, node.inputs))
        return None if parts == list(node.inputs) else b.like(node, *parts)

    return write_parts_faster


def _is_written_in_place(part: Value) -> bool:
    """Return whether Vela has a value's producer write it straight into a concatenation."""
    source = part
    while source.only_user and (view := source.made_by(ops.reshape)):
        source = view.inputs[0]
    producer = source.producer
    if not producer or not source.only_user or producer.op is ops.reinterpret:
        return False
    if len({(1,) * (4 - x.rank) + x.shape for x in (part, source)}) > 1:
        return False
    return producer.op is ops.transpose or Trait.MOVEMENT not in producer.op.traits


@rewrite(ops.transpose)
def planes_by_convolution(b: Builder, node: Node) -> Replacement:
    """Make an image of a few planes channels-last with a convolution, which on U85 takes a tenth
    of the cycles of a transpose.

    Each plane is read as a row of runs of up to 16 pixels. The window spans the planes, and each
    output channel picks one pixel of one plane.
    """
    (x,), (batch, *_) = node.inputs, node.output.type.max_shape
    if node.attrs.order not in ((0, 2, 3, 1), (0, 2, 1)) or batch != 1 or x.dtype != torch.int8:
        return None
    planes, pixels = x.type.max_shape[1], math.prod(x.type.max_shape[2:])
    length = max(size for size in range(1, BRICK + 1) if pixels % size == 0)
    if not 1 < planes <= _MOST_PLANES or length < _SHORTEST_RUN or not x.only_user:
        return None
    if not BRICK <= pixels // length <= LONGEST_AXIS:
        return None
    runs = Fixed(b, b.reshape(x, (1, planes, pixels // length, length)), 1.0, 128)
    picks = torch.eye(length * planes).reshape(-1, length, 1, planes).transpose(1, 3)
    return b.reshape(convolve(runs, picks).at(1.0, torch.int8).value, node.output.shape)


@rewrite(ops.integer_conv)
def stage_shallow_input(b: Builder, node: Node) -> Replacement:
    """Copy an input image of a few channels into the cache, ahead of the first convolution.

    That would read it from DRAM a few bytes at a time, where the copy reads long runs.
    """
    x, *parameters = node.inputs
    source, elements = x, x.type.max_elements
    while source.only_user and (view := source.made_by(ops.reshape, ops.reinterpret)):
        source = view.inputs[0]
    if (source.producer and source.producer.op is not ops.quantize) or source.is_constant:
        return None
    if x.dtype != torch.int8 or x.type.max_shape[3] >= BRICK // 2 or elements < BRICK * BRICK:
        return None
    length = max(size for size in range(1, _LONGEST_RUN + 1) if elements % size == 0)
    if length < BRICK // 2 or elements // length > LONGEST_AXIS:
        return None
    runs = b.reshape(x, (elements // length, length))
    copy = rescale(b, by_product(b, runs, 0), 1.0, torch.int8)
    return b.like(node, b.reshape(copy, x.shape), *parameters)
