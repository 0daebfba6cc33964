"""Folds the operators around a layer into its weights and attributes, batch norms included."""

import math

import torch

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.ir.ops.layers import LAYERS
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.exactness import is_rounded
from lowerdeck.passes.permutations import inverse
from lowerdeck.passes.rewriting import Replacement, rewrite
from lowerdeck.passes.sums.limits import has_whole_weights

_LARGEST_DUPLICATED_BYTES = 1 << 20


def _layer_and_channels(node: Node) -> tuple[Node, torch.Tensor] | None:
    """Return the layer whose result only `node` reads, and `node`'s per-channel constant."""
    x, operand = node.inputs
    layer = x.made_by(*LAYERS, ops.layer_norm)
    if not layer or not x.only_user or operand.data is None or x.shape != node.output.shape:
        return None
    is_per_channel = all(size == 1 for size in operand.shape[:-1])
    if not (is_per_channel and x.dtype.is_floating_point and layer.inputs[2].is_constant):
        return None
    return layer, operand.data.reshape(-1)


def _with_parameters(b: Builder, layer: Node, weight: Value, bias: torch.Tensor) -> Value:
    """Rebuild a layer with another weight and bias."""
    b.inherit(layer)
    return b.like(layer, layer.inputs[0], weight, Value.constant(bias, layer.inputs[2].name))


@rewrite(ops.add, ops.sub)
def fold_shift(b: Builder, node: Node) -> Replacement:
    """Fold the addition or subtraction of a per-channel constant into the layer's bias."""
    if not (found := _layer_and_channels(node)):
        return None
    layer, shift = found
    return _with_parameters(
        b, layer, layer.inputs[1], node.op.reference(layer.inputs[2].data, shift)
    )


@rewrite(ops.mul, ops.div)
def fold_scale(b: Builder, node: Node) -> Replacement:
    """Fold a multiplication or division by a per-channel constant into the layer's parameters."""
    if not (found := _layer_and_channels(node)):
        return None
    layer, scale = found
    _, weight, bias = layer.inputs
    factors = scale if node.op is ops.mul else 1 / scale
    if weight.data is None or not factors.isfinite().all():
        return None
    if not weight.only_user and weight.type.max_bytes > _LARGEST_DUPLICATED_BYTES:
        return None
    if weight.dtype.itemsize < torch.float32.itemsize or _scales_exact_sum(node, layer):
        return None
    if node.op is ops.div and is_rounded(node.output):
        return None
    scaled = node.op.reference(weight.data, scale.reshape(-1, *[1] * (weight.rank - 1)))
    return _with_parameters(
        b, layer, Value.constant(scaled, weight.name), node.op.reference(bias.data, scale)
    )


def _scales_exact_sum(node: Node, layer: Node) -> bool:
    """Return whether a node scales an exact sum, such as a box filter, by a factor that rounds.

    With that factor in the weights, each term would round, and a mean of ones would not be 1.
    """
    factor = uniform(node.inputs[1])
    if factor is None or abs(math.frexp(factor)[0]) == 0.5 or layer.op is ops.layer_norm:
        return False
    return has_whole_weights(layer)


@rewrite(ops.linear)
def empty_linear_as_bias(b: Builder, node: Node) -> Replacement:
    """Replace a `linear` over zero input features by its bias."""
    x, _, bias = node.inputs
    return b.broadcast(bias, node.output.shape) if x.shape[-1] == 0 else None


@rewrite(ops.conv)
def fold_padding(b: Builder, node: Node) -> Replacement:
    """Fold a spatial `pad` with zeros into the padding of the convolution that reads it."""
    x, weight, bias = node.inputs
    # The transpose of an image of one channel is a reshape.
    view = x.made_by(ops.reshape)
    source = view.inputs[0] if view else x
    padded = source.made_by(ops.pad)
    if not padded or padded.attrs.value != 0 or 0 in padded.inputs[0].shape:
        return None
    if [size for size in x.shape if size != 1] != [size for size in source.shape if size != 1]:
        return None
    sides = zip(source.shape, padded.attrs.padding, strict=True)
    long_axes = iter([pair for size, pair in sides if size != 1])
    batch, *space, channels = (next(long_axes) if size != 1 else (0, 0) for size in x.shape)
    is_static = all(isinstance(side, int) for pair in space for side in pair)
    if not is_static or batch != (0, 0) or channels != (0, 0):
        return None
    padding = [(a + c, z + d) for (a, z), (c, d) in zip(space, node.attrs.padding, strict=True)]
    sizes = (size - sum(pair) for size, pair in zip(x.shape[1:-1], space, strict=True))
    image = b.reshape(padded.inputs[0], (x.shape[0], *sizes, x.shape[-1]))
    return b.like(node, image, weight, bias, padding=padding)


@rewrite(ops.linear)
def fold_flattened_transpose(b: Builder, node: Node) -> Replacement:
    """Reorder a classifier's weights, so that it reads channels-last features as they are."""
    x, weight, bias = node.inputs
    flattened = x.made_by(ops.reshape)
    moved = flattened and flattened.inputs[0].made_by(ops.transpose)
    if not moved or not weight.is_constant or not weight.only_user:
        return None
    kept, order, shape = x.rank - 1, moved.attrs.order, moved.output.shape
    if order[:kept] != tuple(range(kept)) or shape[:kept] != x.shape[:kept]:
        return None
    if not all(isinstance(size, int) for size in shape[kept:]):
        return None
    columns = b.reshape(weight, (weight.shape[0], *shape[kept:]))
    restored = b.transpose(columns, (0, *(axis + 1 - kept for axis in inverse(order)[kept:])))
    return b.linear(b.reshape(moved.inputs[0], x.shape), b.reshape(restored, weight.shape), bias)


@rewrite(ops.matmul)
def fold_transposed_operand(b: Builder, node: Node) -> Replacement:
    """Fold a transpose of a matrix product's second operand into its `transpose_b` attribute."""
    left, right = node.inputs
    moved = right.made_by(ops.transpose)
    if not moved or moved.attrs.order != (*range(right.rank - 2), right.rank - 1, right.rank - 2):
        return None
    return b.matmul(left, moved.inputs[0], not node.attrs.transpose_b)


@rewrite(ops.matmul)
def matmul_as_linear(b: Builder, node: Node) -> Replacement:
    """Rewrite a product with one constant matrix as a `linear`."""
    left, right = node.inputs
    if not right.is_constant or any(size != 1 for size in right.shape[:-2]):
        return None
    matrix = b.reshape(right, right.shape[-2:])
    return b.linear(left, matrix if node.attrs.transpose_b else b.swap_axes(matrix, 0, 1))
