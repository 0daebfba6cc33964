"""Offers to merge the narrow groups of a convolution, as in ResNeXt and RegNet, into wider ones.

The kernels compute 8 to 32 output channels at once, however few a group has. Merged groups fill
those lanes, with zeros as the weights between channels that were apart. How wide is best depends on
the processor's vectors, so only timing picks these forms.
"""

import math

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes import (
    Replacement,
    apply_rewrites,
    is_plain_float32,
    may_receive_infinity,
    rewrite,
)

_WIDTHS = (8, 16)


def merge_groups(graph: Graph, compilation: Compilation, assumes_finite: bool) -> None:
    """Choose how many groups to merge, for each float convolution with narrow ones."""
    chosen: dict[Node, int] = {}
    for conv in filter(_is_grouped, graph):
        # A weight of zero would turn an infinity in another group into NaN.
        if not assumes_finite and may_receive_infinity(conv.inputs[0]):
            continue
        groups = conv.attrs.groups
        width = conv.output.type.max_shape[-1] // groups
        counts = (each // width for each in _WIDTHS)
        forms = {f"merged-{count}": count for count in counts if count > 1 and groups % count == 0}
        costs = {"apart": 0.0, **dict.fromkeys(forms, math.inf)}
        if count := forms.get(compilation.choices.choose("groups", [conv], costs)):
            chosen[conv] = count

    @rewrite(ops.conv)
    def conv_with_merged_groups(b: Builder, conv: Node) -> Replacement:
        if conv not in chosen:
            return None
        x, weight, bias = conv.inputs
        assert weight.data is not None
        filters = _block_diagonal(weight.data, conv.attrs.groups, chosen[conv])
        return b.like(conv, x, b.constant(filters), bias, groups=conv.attrs.groups // chosen[conv])

    if chosen:
        apply_rewrites(graph, [conv_with_merged_groups])


def _is_grouped(node: Node) -> bool:
    """Return whether a node is a float convolution whose groups each read several channels."""
    if node.op is not ops.conv or node.attrs.groups == 1 or node.inputs[1].shape[-1] == 1:
        return False
    return is_plain_float32(node) and node.inputs[1].is_constant


def _block_diagonal(filters: torch.Tensor, groups: int, count: int) -> torch.Tensor:
    """Widen each filter to the input channels of `count` adjacent groups."""
    outputs, *window, inputs = filters.shape
    positions = torch.arange(outputs) // (outputs // groups) % count
    widened = filters.new_zeros(outputs, count, *window, inputs)
    widened[torch.arange(outputs), positions] = filters
    return widened.movedim(1, -2).flatten(-2)
