"""Compares a model's example inputs with its calibration data.

An example may be a real input, which the quantized model must get right. It may also be zeros or
noise that only gives the shapes, and then it says nothing against the calibration data.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowerdeck.quantize.quality.replay import Call

_OTHER_UNITS = 8
"""An example that is this many times larger or smaller than every batch is in other units."""
_MOST_ELEMENTS = 1 << 16


def is_placeholder(example: Call, batches: Sequence[Call]) -> bool:
    """Return whether an example is only zeros or noise, beside calibration data that is not."""
    varying = [i for i, x in enumerate(example) if not is_constant([x])]
    for i in varying:
        x, seen = example[i], [batch[i] for batch in batches]
        # Calibration data that is noise too has no better claim to be typical than the example.
        if not _is_standard_noise(x) or is_constant(seen) or _is_white(seen):
            return False
    return True


def is_among(example: Call, batches: Sequence[Call]) -> bool:
    """Return whether an example is one of the batches."""
    return any(all(map(torch.equal, example, batch)) for batch in batches)


def is_in_other_units(example: Call, batches: Sequence[Call]) -> bool:
    """Return whether an input of the example is far larger or smaller than in every batch."""
    return bool(batches) and mismatch([""] * len(example), example, batches) is not None


def mismatch(names: Sequence[str], example: Call, batches: Sequence[Call]) -> str | None:
    """Return a sentence if an input of the example is in other units than in every batch."""
    for i, (name, x) in enumerate(zip(names, example, strict=True)):
        seen = [batch[i] for batch in batches]
        if not x.is_floating_point() or is_constant([x]) or not _is_out_of_scale(x, seen):
            continue
        # Standard noise of another form may be a placeholder after all, so it is not refused.
        if not _is_standard_noise(x) or _has_same_form(x, seen) or is_constant(seen):
            return (
                f"The input `{name}` spans {_span([x])} in the example, but {_span(seen)} in "
                "the calibration data."
            )
    return None


def is_all_zeros(batches: Sequence[Call]) -> bool:
    """Return whether the batches have float inputs, and all of those hold nothing but zeros."""
    floats = [x for batch in batches for x in batch if x.is_floating_point() and x.numel()]
    return bool(floats) and not any(x.any() for x in floats)


def _numbers(tensors: Sequence[Tensor]) -> Tensor:
    """Return the finite elements of some tensors, thinned if there are many."""
    step = sum(x.numel() for x in tensors) // _MOST_ELEMENTS | 1
    joined = torch.cat([x.flatten()[::step].real.double() for x in tensors])
    return joined[joined.isfinite()]


def _span(tensors: Sequence[Tensor]) -> str:
    numbers = _numbers(tensors)
    return f"{float(numbers.min()):.3g} to {float(numbers.max()):.3g}"


def is_constant(tensors: Sequence[Tensor]) -> bool:
    """Return whether all elements of some tensors are equal."""
    filled = [x for x in tensors if x.numel()]
    return all(bool((x == filled[0].flatten()[0]).all()) for x in filled)


def _size(x: Tensor) -> float:
    numbers = _numbers([x])
    return float(numbers.norm()) / math.sqrt(max(len(numbers), 1))


def _is_out_of_scale(x: Tensor, seen: Sequence[Tensor]) -> bool:
    sizes = [_size(each) for each in seen]
    return not min(sizes) / _OTHER_UNITS <= _size(x) <= max(sizes) * _OTHER_UNITS


def _is_standard_noise(x: Tensor) -> bool:
    """Return whether a tensor could have come from `torch.randn` or `torch.rand`."""
    numbers = _numbers([x])
    if not x.is_floating_point() or len(numbers) < 2 or numbers.equal(numbers.round()):
        return False
    chance = 4 / math.sqrt(len(numbers))
    is_unit = bool(numbers.min() >= 0 and numbers.max() < 1)
    mean, deviation = (0.5, math.sqrt(1 / 12)) if is_unit else (0.0, 1.0)
    standard = (numbers - mean) / deviation
    distance = max(abs(float(standard.mean())), abs(float(standard.std()) - 1))
    return distance < chance and _is_white([x])


def _is_white(tensors: Sequence[Tensor]) -> bool:
    """Return whether neighbouring elements are uncorrelated, along each axis and between calls."""
    alike = [x for x in tensors if x.shape == tensors[0].shape]
    stacked = torch.stack(alike).float().nan_to_num(0.0, 0.0, 0.0)
    centred = stacked - stacked.mean()
    variance = float(centred.square().mean())
    for axis, size in enumerate(centred.shape):
        if size > 1:
            products = centred.narrow(axis, 0, size - 1) * centred.narrow(axis, 1, size - 1)
            if abs(products.mean()) > variance * (0.05 + 4 / math.sqrt(products.numel())):
                return False
    return True


def _has_same_form(x: Tensor, seen: Sequence[Tensor]) -> bool:
    """Return whether an example could be one of the batches, times a factor."""
    ours, theirs = _numbers([x]), _numbers(seen)
    offsets = [float(numbers.mean() / numbers.std()) for numbers in (ours, theirs)]
    return abs(offsets[0] - offsets[1]) < 0.1 + 4 / math.sqrt(min(len(ours), len(theirs)))
