"""Runs a float depthwise convolution of few channels with each whole row as one pixel.

XNNPACK's depthwise kernels fetch the address of every tap for each pixel, which takes longer than
the products unless a pixel has several vectors of channels. A row can be one pixel if each column
of the filter gets its own copy of the row, shifted by one column more than the last.
"""

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import Replacement, apply_rewrites, is_plain_float32, rewrite
from lowerdeck_xnnpack.speed.cost import Processor
from lowerdeck_xnnpack.speed.processors import processor_of

_TAPS = 3
"""The filter's width. One node joins three copies of a row, and the zeros before and after them."""
_MOST_CHANNELS = 16
_LEAST_COLUMNS, _MOST_ROW_ELEMENTS = 8, 1 << 11
"""The filter is repeated for each column, and should stay in the first-level cache."""


def choose_forms(graph: Graph, compilation: Compilation) -> None:
    """Run each narrow depthwise convolution either by pixels or by whole rows."""
    processor = processor_of(compilation)
    chosen: dict[Node, Node] = {}
    for conv in filter(_is_narrow_depthwise, graph):
        user = conv.output.only_user
        nodes = [conv, user] if user and user.op is ops.clamp else [conv]
        if compilation.choices.choose("narrow depthwise", nodes, _costs(conv, processor)) == "rows":
            chosen[nodes[-1]] = conv

    @rewrite(ops.conv, ops.clamp)
    def depthwise_by_rows(b: Builder, node: Node) -> Replacement:
        return _build(b, node, chosen[node]) if node in chosen else None

    if chosen:
        apply_rewrites(graph, [depthwise_by_rows])


def _is_narrow_depthwise(node: Node) -> bool:
    if node.op is not ops.conv or node.output.rank != 4 or not is_plain_float32(node):
        return False
    (x, weight, bias), attrs = node.inputs, node.attrs
    if not (x.type.is_static and x.type.max_elements and weight.is_constant and bias.is_constant):
        return False
    *_, width, channels = x.type.max_shape
    is_depthwise = 1 < attrs.groups == channels == weight.shape[0]
    keeps_width = (weight.shape[2], attrs.stride[1], attrs.dilation[1]) == (_TAPS, 1, 1)
    is_narrow = channels <= _MOST_CHANNELS and width * channels <= _MOST_ROW_ELEMENTS
    is_plain = weight.shape[1] in (1, _TAPS) and attrs.padding[1] == (1, 1)
    return is_depthwise and keeps_width and is_narrow and is_plain and width >= _LEAST_COLUMNS


def _costs(conv: Node, processor: Processor) -> dict[str, float]:
    batch, height, width, channels = conv.inputs[0].type.max_shape
    rows, taps = batch * conv.output.type.max_shape[1], conv.inputs[1].type.max_shape[1] * _TAPS
    parts, row = _TAPS + 2, (width + 1) * channels
    # Each part of a concatenation is a node.
    joining = processor.time_of_copies(batch * height * _TAPS * row, batch * height * parts)
    joining += processor.time_of(nodes=parts - 1)
    cropping = processor.time_of_copies(rows * row, rows)
    return {
        "pixels": processor.time_of_depthwise(rows * width, channels, taps),
        "rows": joining + processor.time_of_depthwise(rows, row, taps) + cropping,
    }


def _build(b: Builder, last: Node, conv: Node) -> Value:
    """Build a convolution by rows, followed by the clamp `last` unless that is `conv` itself."""
    (x, weight, bias), attrs = conv.inputs, conv.attrs
    assert weight.data is not None
    assert bias.data is not None
    b.inherit(conv)
    batch, height, width, channels = x.type.max_shape
    # Cut into parts that are one column longer than a row, each copy starts one column earlier than
    # the last. The extra column mixes the ends of the copies, and is dropped.
    columns = width + 1
    before, after = (b.constant(torch.zeros(batch, height, each, channels)) for each in (1, 2))
    copies = b.concat(before, *[x] * _TAPS, after, axis=2)
    filters = weight.data.repeat(columns, 1, 1, 1)
    rows = b.like(
        conv,
        b.reshape(copies, (batch, height, _TAPS, columns * channels)),
        b.constant(filters),
        b.constant(bias.data.repeat(columns)),
        padding=(attrs.padding[0], (0, 0)),
        groups=len(filters),
    )
    rows = rows if last is conv else b.like(last, rows)
    return b.narrow(b.reshape(rows, (batch, rows.shape[1], columns, channels)), 2, 0, width)
