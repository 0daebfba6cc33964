"""The operator in the IR: its definition, its converter, a pass, and its lowering to XNNPACK."""

import torch

from lowerdeck.backend import Compilation, lowering, shapes_are_static
from lowerdeck.frontend import CallBuilder
from lowerdeck.ir import Builder, Node, TensorType, Value, operator, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite
from lowerdeck_blur import torch_operator
from lowerdeck_xnnpack.api import GraphEmitter

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _blur_type(x: TensorType, *, stride: int) -> TensorType:
    batch, height, width, channels = x.shape
    return x.with_shape((batch, (height - 1) // stride + 1, (width - 1) // stride + 1, channels))


@operator(_blur_type, steps_per_element=lambda node: 9)
def blur(x: torch.Tensor, *, stride: int) -> torch.Tensor:
    """A 3x3 binomial blur of channels-last images."""
    blurred: torch.Tensor = torch_operator.blur(x.permute(_CHANNELS_FIRST))
    return blurred.permute(_CHANNELS_LAST)[:, ::stride, ::stride]


def convert(b: CallBuilder, images: Value) -> Value:
    """Import a call of the PyTorch operator. The transposes cancel with those of a convolution."""
    blurred = b.apply(blur, b.transpose(images, _CHANNELS_LAST), stride=1)
    return b.transpose(blurred, _CHANNELS_FIRST)


@rewrite(ops.slice)
def blur_only_what_is_kept(b: Builder, node: Node) -> Replacement:
    """Rewrite a slice that takes every nth pixel of a blur as a blur with stride n."""
    source, stride = node.inputs[0].made_by(blur), node.attrs.steps[-2:][0]
    if not source or not source.output.only_user or source.attrs.stride != 1:
        return None
    is_subsampling = node.attrs.steps == (1, stride, stride, 1) and not any(node.attrs.starts)
    if not is_subsampling or node.output.type != _blur_type(source.output.type, stride=stride):
        return None
    return b.like(source, *source.inputs, stride=stride)


def fuse_subsampling(compilation: Compilation) -> None:
    """Fuse each blur with the subsampling that follows it."""
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [blur_only_what_is_kept])


@lowering(blur, rules=[shapes_are_static])
def blur_as_depthwise_conv(out: GraphEmitter, node: Node) -> None:
    """Emit a blur as XNNPACK's depthwise convolution, with the same filter for every channel."""
    channels, stride = node.output.type.max_shape[-1], node.attrs.stride
    filters = torch_operator.KERNEL[None, :, :, None].expand(1, 3, 3, channels)
    out.node_with_clamp(
        "depthwise_conv",
        node.output,
        **dict.fromkeys(["pad_top", "pad_right", "pad_bottom", "pad_left"], 1),
        **dict.fromkeys(["window_height", "window_width"], 3),
        **dict.fromkeys(["stride_height", "stride_width"], stride),
        **dict.fromkeys(["dilation_height", "dilation_width", "group_inputs", "group_outputs"], 1),
        groups=channels,
        input=out.id(node.inputs[0]),
        filter=out.constant(filters, packed_for=("blur", stride)),
        bias=out.constant(torch.zeros(channels), packed_for=("blur", stride)),
    )
