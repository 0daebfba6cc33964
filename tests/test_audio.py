"""An audio front end, as users write one, inside the compiled file."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

from lowerdeck.testing import check
from models.audio import mel_filters


class LogMel(nn.Module):
    """A log-mel spectrogram of 16 kHz audio, with 25 ms frames every 10 ms."""

    def __init__(self, bands=20):
        super().__init__()
        self.register_buffer("filters", mel_filters(bands, 400))

    def forward(self, audio):
        window = torch.hann_window(400)
        spectrum = torch.stft(audio, 400, 160, window=window, return_complex=True)
        levels = (self.filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        return (torch.maximum(levels, levels.max() - 8) + 4) / 4


def sound(samples):
    generator = torch.Generator().manual_seed(samples)
    time = torch.arange(samples) / 16000
    return (torch.sin(2 * math.pi * 440 * time) + torch.randn(1, samples, generator=generator)) / 8


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_log_mel_is_wholly_on_the_target(target):
    check(LogMel(), sound(2400), target=target)


def test_log_mel_of_any_length():
    shapes = [{1: Dim.DYNAMIC(min=1000, max=4000)}]
    options = {"dynamic_shapes": shapes, "then": [[sound(1601)], [sound(3999)]], "fallbacks": None}
    check(LogMel(), sound(2400), target="xnnpack", **options)
