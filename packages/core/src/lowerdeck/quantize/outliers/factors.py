"""The search for factors that move the scale of loud channels from activations into weights.

Channels that share a scale with a few loud ones get few steps. Dividing the loud channels, and
multiplying the weights that read them, trades that rounding error for a larger one of the weights.
The factors tried are those of SmoothQuant (Xiao et al.). Static and dynamic schemes round in
different ways, so each brings its own estimate of the noise.
"""

from collections.abc import Callable, Sequence

import torch

_LARGEST_RATIO = 2.0**12


def candidate_factors(
    channels: torch.Tensor, strengths: Sequence[float], columns: torch.Tensor | None = None
) -> list[torch.Tensor]:
    """Return factors to divide the channels by, for each strength, given the channels' sizes.

    A strength of 1 makes the channels level. One of 0 makes the weights' columns level, if
    `columns` has their sizes, and otherwise changes nothing.
    """
    channels = _relative(channels)
    columns = torch.ones_like(channels) if columns is None else _relative(columns)
    return [channels**strength / columns ** (1 - strength) for strength in strengths]


def least_noisy(
    candidates: Sequence[torch.Tensor],
    noise: Callable[[torch.Tensor], torch.Tensor],
    most_noise_left: float,
) -> torch.Tensor | None:
    """Return the factors with the least noise, if they leave under `most_noise_left` of it.

    `noise` gives the noise power under some factors: one number, or one for each layer.
    """
    before = noise(torch.ones_like(candidates[0]))
    # The mean of ratios rejects factors that help one layer at a great cost to another.
    ratios = torch.stack([(noise(factors) / before).mean() for factors in candidates])
    best = int(ratios.nan_to_num(torch.inf).argmin())
    return candidates[best] if ratios[best] < most_noise_left else None


def _relative(sizes: torch.Tensor) -> torch.Tensor:
    """Return sizes over their median, within limits that keep the factors finite."""
    return (sizes / sizes[sizes > 0].median()).clamp(1 / _LARGEST_RATIO, _LARGEST_RATIO)
