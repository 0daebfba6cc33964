"""The blocks that the zoo's convolutional networks are made of."""

from collections.abc import Callable

from torch import Tensor, nn

Activation = Callable[[], nn.Module]


def conv(
    in_width: int,
    out_width: int,
    kernel: int = 3,
    stride: int = 1,
    groups: int = 1,
    activation: Activation = nn.ReLU,
) -> nn.Sequential:
    """Build a padded convolution, a batch norm and an activation."""
    layer = nn.Conv2d(in_width, out_width, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(out_width), activation())


def separable(in_width: int, out_width: int, stride: int = 1) -> nn.Sequential:
    depthwise = conv(in_width, in_width, 3, stride, groups=in_width)
    return nn.Sequential(depthwise, conv(in_width, out_width, 1))


def classifier(width: int, classes: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, classes))


class Residual(nn.Module):
    def __init__(
        self, body: nn.Module, skip: nn.Module | None = None, activation: Activation = nn.Identity
    ) -> None:
        super().__init__()
        self.body, self.skip, self.act = body, skip or nn.Identity(), activation()

    def forward(self, x: Tensor) -> Tensor:
        activated: Tensor = self.act(self.body(x) + self.skip(x))
        return activated


def basic_block(in_width: int, out_width: int, stride: int) -> Residual:
    """Build ResNet's block of two convolutions."""
    body = nn.Sequential(
        conv(in_width, out_width, 3, stride), conv(out_width, out_width, activation=nn.Identity)
    )
    skip = conv(in_width, out_width, 1, stride, activation=nn.Identity) if stride > 1 else None
    return Residual(body, skip, nn.ReLU)


class SqueezeExcite(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        squeezed = max(8, width // 32 * 8)
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, squeezed, 1),
            nn.ReLU(),
            nn.Conv2d(squeezed, width, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        gate: Tensor = self.gate(x)
        return x * gate


def inverted_residual(
    in_width: int,
    mid_width: int,
    out_width: int,
    kernel: int,
    stride: int,
    activation: Activation,
    squeeze_excite: bool = False,
) -> nn.Module:
    """Build MobileNet's block: expand, filter each channel, project."""
    body = nn.Sequential()
    if mid_width != in_width:
        body.append(conv(in_width, mid_width, 1, activation=activation))
    body.append(conv(mid_width, mid_width, kernel, stride, mid_width, activation))
    if squeeze_excite:
        body.append(SqueezeExcite(mid_width))
    body.append(conv(mid_width, out_width, 1, activation=nn.Identity))
    return Residual(body) if stride == 1 and in_width == out_width else body


class ChannelNorm(nn.LayerNorm):
    """A layer norm over the channels of each pixel of an image."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def convnext_block(width: int) -> Residual:
    """Build ConvNeXt's block: a 7x7 depthwise filter, a norm, and two layers around a GELU."""
    return Residual(
        nn.Sequential(
            nn.Conv2d(width, width, 7, padding=3, groups=width),
            ChannelNorm(width, eps=1e-6),
            nn.Conv2d(width, 4 * width, 1),
            nn.GELU(),
            nn.Conv2d(4 * width, width, 1),
        )
    )
