"""Audio front ends and streaming convolutions, written as users write them."""

import math

import torch
from torch import Tensor, nn


def mel_filters(bands: int, length: int) -> Tensor:
    """Return triangular mel filters [bands, bins] for transforms of 16 kHz audio."""
    mels = torch.linspace(0, math.log1p(8000 / 700), bands + 2)
    edges, hertz = 700 * mels.expm1()[:, None], torch.linspace(0, 8000, length // 2 + 1)
    rising = (hertz - edges[:-2]) / (edges[1:-1] - edges[:-2])
    falling = (edges[2:] - hertz) / (edges[2:] - edges[1:-1])
    return rising.minimum(falling).clamp(min=0)


class Stft(nn.Module):
    """The complex spectrum of Hann windows, 160 samples apart."""

    window: Tensor

    def __init__(self, length: int) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(length))

    def spectrum(self, audio: Tensor) -> Tensor:
        return torch.stft(audio, len(self.window), 160, window=self.window, return_complex=True)

    def forward(self, audio: Tensor) -> Tensor:
        return torch.view_as_real(self.spectrum(audio))


class LogMel(Stft):
    """A log-mel spectrogram."""

    filters: Tensor

    def __init__(self, length: int, bands: int = 40) -> None:
        super().__init__(length)
        self.register_buffer("filters", mel_filters(bands, length))

    def forward(self, audio: Tensor) -> Tensor:
        return (self.filters @ self.spectrum(audio).abs() ** 2 + 1e-6).log()


class SpectralGate(Stft):
    """Turns down the quiet bins of a spectrum, and returns to samples."""

    def forward(self, audio: Tensor) -> Tensor:
        spectrum = self.spectrum(audio)
        gated = spectrum * spectrum.abs().sigmoid()
        return torch.istft(gated, len(self.window), 160, window=self.window)


class StreamingConv(nn.Module):
    """A causal convolution with a residual, which keeps its history from call to call."""

    history: Tensor

    def __init__(self, channels: int, dilation: int, groups: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 3, dilation=dilation, groups=groups)
        self.register_buffer("history", torch.zeros(1, channels, 2 * dilation))

    def forward(self, frames: Tensor) -> Tensor:
        window = torch.cat([self.history, frames], 2)
        self.history.copy_(window[..., frames.shape[2] :])
        return frames + torch.relu(self.conv(window))


def streaming_tcn(channels: int, layers: int, groups: int = 1) -> nn.Module:
    """Return a stack of streaming convolutions, whose dilation doubles from 1."""
    return nn.Sequential(*(StreamingConv(channels, 2**i, groups) for i in range(layers)))
