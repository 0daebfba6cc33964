"""Small encoder-decoder CNNs with skip connections, one for each common way to upsample."""

from collections.abc import Callable
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.conv_blocks import conv
from models.inputs import ModelAndInputs, floats

Upsampler = Callable[[int, int], nn.Module]
"""Builds the layers that double an image's size, given its channels before and after."""

_WIDTHS = (16, 32, 64)
_CLASSES = 2


class UNet(nn.Module):
    def __init__(self, upsampler: Upsampler, adds_skips: bool) -> None:
        super().__init__()
        self.adds_skips = adds_skips
        self.encoder = nn.ModuleList(conv(*pair) for pair in pairwise((3, *_WIDTHS)))
        self.upsamplers = nn.ModuleList(upsampler(*pair) for pair in pairwise(_WIDTHS[::-1]))
        self.decoder = nn.ModuleList(
            conv(width if adds_skips else 2 * width, width) for width in _WIDTHS[-2::-1]
        )
        self.head = nn.Conv2d(_WIDTHS[0], _CLASSES, 1)

    def forward(self, x: Tensor) -> Tensor:
        *levels, bottom = self.encoder
        skips = []
        for encode in levels:
            skips.append(encode(x))
            x = F.max_pool2d(skips[-1], 2)
        x = bottom(x)
        for upsample, decode, skip in zip(self.upsamplers, self.decoder, skips[::-1], strict=True):
            x = decode(upsample(x) + skip if self.adds_skips else torch.cat([upsample(x), skip], 1))
        scores: Tensor = self.head(x)
        return scores


def _resizer(mode: str) -> Upsampler:
    return lambda wide, narrow: nn.Sequential(
        conv(wide, narrow, 1), nn.Upsample(scale_factor=2, mode=mode)
    )


def _transposed(kernel: int) -> Upsampler:
    return lambda wide, narrow: nn.ConvTranspose2d(wide, narrow, kernel, 2, kernel // 2 - 1)


def _unet(upsampler: Upsampler, adds_skips: bool = False) -> Callable[[], ModelAndInputs]:
    return lambda: (UNet(upsampler, adds_skips), floats((1, 3, 64, 64)))


UNETS = {
    "unet_nearest": _unet(_resizer("nearest")),
    "unet_nearest_added": _unet(_resizer("nearest"), adds_skips=True),
    "unet_bilinear": _unet(_resizer("bilinear")),
    "unet_transposed": _unet(_transposed(2)),
    "unet_transposed_added": _unet(_transposed(4), adds_skips=True),
}
