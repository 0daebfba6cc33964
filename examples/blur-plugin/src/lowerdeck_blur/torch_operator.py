"""The PyTorch operator that a model calls: the blur that precedes anti-aliased downsampling."""

import torch
import torch.nn.functional as F

_TAPS = torch.tensor([0.25, 0.5, 0.25])
KERNEL = torch.outer(_TAPS, _TAPS)


@torch.library.custom_op("lowerdeck_blur::blur", mutates_args=())
def blur(images: torch.Tensor) -> torch.Tensor:
    """A 3x3 blur with zero padding, of images as [batch, channels, height, width]."""
    channels = images.shape[1]
    filters = KERNEL.to(images.dtype).expand(channels, 1, 3, 3)
    return F.conv2d(images, filters, padding=1, groups=channels).contiguous()


@blur.register_fake
def _result(images: torch.Tensor) -> torch.Tensor:
    return images.new_empty(images.shape)
