"""Speeds up the first convolution of an int8 network, which reads few channels.

The int8 kernels read several channels at a time, however few a pixel has. Folding the columns of
one stride into the channels gives fewer taps of more channels, and changes no scale and no result.
"""

import math

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes import Replacement, apply_rewrites, fold_columns_into_channels, rewrite

_CHANNELS_PER_STEP = 8
"""The channels that most int8 kernels read at a time."""
_MOST_CHANNELS = 15
"""Some kernels read more, so timing may find a gain with up to this many."""


def choose_forms(graph: Graph, compilation: Compilation) -> None:
    """Fold each narrow, strided int8 convolution of a graph, or leave it direct."""

    @rewrite(ops.conv)
    def fold_if_chosen(b: Builder, node: Node) -> Replacement:
        if not (_is_narrow_int8(node) and _can_fold(node)):
            return None
        costs = {"direct": 1, "folded": 0 if _saves_steps(node) else math.inf}
        form = compilation.choices.choose("stem", [node], costs)
        return fold_columns_into_channels(b, node) if form == "folded" else None

    apply_rewrites(graph, [fold_if_chosen])


def _is_narrow_int8(node: Node) -> bool:
    if node.op is not ops.conv or node.output.rank != 4 or node.attrs.groups != 1:
        return False
    x, weight, _ = node.inputs
    is_int8 = all(each.quant and each.dtype == torch.int8 for each in (x, weight, node.output))
    return is_int8 and weight.is_constant and x.type.max_shape[3] <= _MOST_CHANNELS


def _folded_taps(conv: Node) -> int:
    """Return the folded filter's width. Its windows begin at a multiple of the stride."""
    stride, before = conv.attrs.stride[1], conv.attrs.padding[1][0]
    return len(range(0, -before % stride + conv.inputs[1].type.max_shape[2], stride))


def _can_fold(conv: Node) -> bool:
    """Return whether folding gives fewer taps, and needs no copy to pad or crop the input."""
    width, stride, before = conv.inputs[0].shape[2], conv.attrs.stride[1], conv.attrs.padding[1][0]
    if not isinstance(width, int) or width % stride or conv.attrs.dilation[1] != 1:
        return False
    taps = conv.inputs[1].type.max_shape[2]
    end = (conv.output.type.max_shape[2] - 1) * stride - before + taps
    return _folded_taps(conv) < taps and end > width - stride


def _saves_steps(conv: Node) -> bool:
    *_, taps, channels = conv.inputs[1].type.max_shape
    steps = _folded_taps(conv) * math.ceil(channels * conv.attrs.stride[1] / _CHANNELS_PER_STEP)
    return channels < _CHANNELS_PER_STEP and steps < taps
