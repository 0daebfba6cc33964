"""Chooses channel factors for static layers, where one scale serves a whole activation."""

import statistics
from collections.abc import Mapping

import torch

from lowerdeck.ir import Node, Quantization, Value
from lowerdeck.quantize.calibration.observations import ChannelMeans
from lowerdeck.quantize.outliers.channel_groups import ChannelGroup, group_count
from lowerdeck.quantize.outliers.factors import candidate_factors, least_noisy

_STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
_MOST_NOISE_LEFT = 0.5
"""Rescaling must halve the noise power, to be more than a fit to the samples."""
_SAMPLES_FOR_A_SIZE = 16
_UNUSUAL_CREST = 1.5
"""A channel's peak over its RMS is unusual beyond this multiple of the median channel's."""
_LOUDEST_ROW = 32.0
"""A row with over this multiple of a typical norm is left out. It says nothing about channels."""


class ChannelStatistics(ChannelMeans):
    """The extremes and the power of each channel of a layer's input."""

    def clear(self) -> None:
        super().clear()
        self.rows = 0
        self._typical_norms: list[float] = []
        self.low = self.high = self.squares = self.nonzero = torch.zeros(())

    def add(self, tensor: torch.Tensor) -> None:
        if not tensor.numel():
            return
        rows = tensor.reshape(-1, tensor.shape[-1])
        norms = rows.norm(dim=1)
        if (norms > 0).any():
            self._typical_norms.append(float(norms[norms > 0].median()))
            rows = rows[norms <= _LOUDEST_ROW * statistics.median(self._typical_norms)]
        if not len(rows):
            return
        self.rows += len(rows)
        self.low, self.high = self.low.minimum(rows.amin(0)), self.high.maximum(rows.amax(0))
        self.squares = self.squares + rows.square().sum(0)
        self.nonzero = self.nonzero + rows.count_nonzero(0)

    def magnitudes(self) -> torch.Tensor:
        """Return each channel's size: its RMS where active, or more if it has unusual peaks.

        The peaks themselves vary by chance. Levelling them would leave no room for later inputs.
        """
        rms = (self.squares / self.nonzero.clamp(min=1)).sqrt()
        peaks = self.high.maximum(-self.low)
        usual_crest = (peaks / rms).nanmedian()
        sizes = rms.maximum(peaks / (_UNUSUAL_CREST * usual_crest))
        # A channel that was seldom active must not be magnified, since a later input may be larger.
        is_known = self.nonzero >= _SAMPLES_FOR_A_SIZE
        return sizes.where(is_known, sizes.maximum(sizes[sizes > 0].median()))


def best_factors(
    group: ChannelGroup,
    seen: Mapping[Value, ChannelStatistics],
    formats: Mapping[Node, Quantization],
) -> torch.Tensor | None:
    """Return the factors that leave a group's readers the least noise, if they help enough.

    `formats` has the format of the weights of each quantized layer.
    """
    readers = [
        _Reader(layer, seen[layer.inputs[0]], formats[layer])
        for layer in group.readers
        if layer.inputs[0] in seen and layer in formats
    ]
    if not readers:
        return None
    sizes = torch.stack([each.seen.magnitudes() for each in readers]).amax(0)
    columns = torch.stack([each.column_peaks for each in readers]).amax(0)
    if not (sizes.isfinite().all() and sizes.any() and columns.any()):
        return None
    return least_noisy(
        candidate_factors(sizes, _STRENGTHS, columns),
        lambda factors: torch.stack([each.noise(factors) for each in readers]),
        _MOST_NOISE_LEFT,
    )


class _Reader:
    """A quantized layer, with what is needed to predict its noise under any factors."""

    def __init__(self, layer: Node, seen: ChannelStatistics, format: Quantization) -> None:
        weight, groups = layer.inputs[1].data, group_count(layer)
        assert weight is not None
        taps = weight.reshape(groups, len(weight) // groups, -1, weight.shape[-1])
        self._has_one_scale = format.axis is None
        self._weight_steps = format.limits[1] - format.zero_point
        self._weight_peaks = taps.abs().amax(2)
        self._gains = taps.square().sum((1, 2)).flatten()
        self._powers = seen.squares / seen.rows * taps.shape[2]
        self._active = seen.nonzero / seen.rows
        self.seen = seen
        self.column_peaks = self._weight_peaks.amax(1).flatten()

    def noise(self, factors: torch.Tensor) -> torch.Tensor:
        """Return the noise power in all outputs, from rounding the input and the weights."""
        step = ((self.seen.high / factors).max() - (self.seen.low / factors).min()) / 255
        from_input = step**2 * (self._gains * self._active * factors**2).sum()
        groups = len(self._weight_peaks)
        peaks = (self._weight_peaks * factors.reshape(groups, 1, -1)).amax(2)
        steps = (
            peaks.max().expand_as(peaks) if self._has_one_scale else peaks
        ) / self._weight_steps
        powers = (self._powers / factors**2).reshape(groups, -1).sum(1)
        return (from_input + steps.square().sum(1) @ powers) / 12
