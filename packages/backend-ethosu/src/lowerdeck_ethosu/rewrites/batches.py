"""Splits batched 16-bit convolutions. Vela unrolls a batch itself, but fails on 48-bit sums."""

import torch

from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import Replacement, rewrite


@rewrite(ops.rescale)
def int16_conv_image_by_image(b: Builder, node: Node) -> Replacement:
    """Run a 16-bit convolution and its rescale on one image of the batch at a time."""
    sums, *scales = node.inputs
    conv = sums.made_by(ops.integer_conv, ops.integer_conv_transpose)
    if not conv or sums.dtype != torch.int64 or sums.shape[0] == 1:
        return None
    x, *parameters = conv.inputs
    images = (b.narrow(x, 0, index, 1) for index in range(x.type.max_shape[0]))
    results = [b.like(node, b.like(conv, image, *parameters), *scales) for image in images]
    return b.concat(*results, axis=0)
