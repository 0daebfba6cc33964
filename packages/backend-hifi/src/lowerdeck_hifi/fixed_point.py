"""nnlib's fixed-point arithmetic on int64 tensors, bit for bit as in `c/standins/rounding.h`."""

import math

import numpy as np
import torch
from torch import Tensor

Scale = tuple[int, int]
"""A multiplier and a shift, which represent the factor multiplier * 2^(shift - 31)."""

_INT32_MAX = 2**31 - 1
# At this factor an input of 1 saturates any result, and every kernel still accepts the shift.
_LARGEST_FACTOR = 2.0**15 - 1
_EXP_FACTORS = (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)
_EXP_OF_MINUS_EIGHTH, _THIRD = 1895147668, 715827883


def split_scales(factors: Tensor) -> tuple[Tensor, Tensor]:
    """Return the multipliers and shifts that come nearest to some factors. No multiplier is 0."""
    exact = factors.double().clamp(max=_LARGEST_FACTOR).numpy()
    shifts = np.frexp(exact)[1].clip(min=-31)
    multipliers = np.rint(np.ldexp(exact, 31 - shifts)).clip(1, _INT32_MAX)
    return torch.from_numpy(multipliers).int(), torch.from_numpy(shifts).int()


def split_scale(factor: float) -> Scale:
    multipliers, shifts = split_scales(torch.tensor([factor], dtype=torch.float64))
    return int(multipliers), int(shifts)


def _shift_up(x: Tensor, shift: Tensor | int) -> Tensor:
    return (x << shift).clamp(-_INT32_MAX - 1, _INT32_MAX)


def _half(shift: Tensor | int) -> Tensor | int:
    return (1 << shift) >> 1


def _shift_down(x: Tensor, shift: Tensor | int) -> Tensor:
    return (x + _half(shift) - ((x < 0) & (shift > 0)).long()) >> shift


def _high_product(a: Tensor, b: Tensor | int) -> Tensor:
    return ((a * b + (1 << 30)) >> 31).clamp(max=_INT32_MAX)


def scale(x: Tensor, multiplier: Tensor | int, shift: Tensor | int, rounds_once: bool) -> Tensor:
    """Multiply by a `Scale`, rounding once or twice as nnlib was built to."""
    shift = torch.as_tensor(shift).long()
    if rounds_once:
        return (x * multiplier + _half(31 - shift)) >> (31 - shift)
    product = _high_product(_shift_up(x, shift.clamp(min=0)), multiplier)
    return _shift_down(product, (-shift).clamp(min=0))


def scale_48_bits(x: Tensor, multiplier: Tensor | int, shift: Tensor | int) -> Tensor:
    """Multiply 48-bit sums of 16-bit products by a `Scale`, its multiplier rounded to 16 bits."""
    narrow = ((torch.as_tensor(multiplier).long() + (1 << 15)) >> 16).clamp(max=0x7FFF)
    right = 15 - torch.as_tensor(shift).long()
    return (x * narrow + _half(right)) >> right


def softmax_parameters(input_scale: float) -> tuple[int, int, int] | None:
    """Return the softmax kernel's parameters for an input scale, or None if it is out of range.

    They are the lowest difference from a row's maximum whose exponential still counts, and the
    shift and the multiplier that convert a difference to Q5.26.
    """
    fraction, shift = math.frexp(input_scale * 2**26)
    if not 0 <= shift <= 30:
        return None
    # HiFi 5 keeps 16 bits of the least difference, and no two bytes differ by more than 255.
    return -min((31 << 26) >> shift, 255), shift, min(round(fraction * 2**31), _INT32_MAX)


def softmax(x: Tensor, least_difference: int, left_shift: int, multiplier: int) -> Tensor:
    """Compute softmax along the last axis, in steps of 2^-16, as `c/standins/softmax.h` does."""
    differences = x - x.amax(-1, keepdim=True)
    exponents = _high_product(_shift_up(differences, left_shift), multiplier)
    powers = _exp(exponents) * (differences >= least_difference)
    total = _shift_down(powers, 12).sum(-1, keepdim=True)
    headroom = 32 - torch.frexp(total.double())[1].long()
    reciprocal = _reciprocal(total << (headroom - 1))
    return _shift_down(_high_product(reciprocal, powers), 27 - headroom)


def _exp(x: Tensor) -> Tensor:
    quarter = 1 << 24
    fraction = (x & (quarter - 1)) - quarter
    d = fraction * 32 + (1 << 28)
    d2 = _high_product(d, d)
    d3, d4 = _high_product(d2, d), _high_product(d2, d2)
    tail = _shift_down(_high_product(_shift_down(d4, 2) + d3, _THIRD) + d2, 1)
    result = _EXP_OF_MINUS_EIGHTH + _high_product(d + tail, _EXP_OF_MINUS_EIGHTH)
    for bit, factor in enumerate(_EXP_FACTORS):
        is_set = (fraction - x) & (quarter << bit) != 0
        result = torch.where(is_set, _high_product(result, factor), result)
    return torch.where(x == 0, _INT32_MAX, result)


def _reciprocal(x: Tensor) -> Tensor:
    guess = 1515870810 + _high_product(x, -1010580540)
    for _ in range(3):
        guess = guess + _shift_up(_high_product(guess, (1 << 29) - _high_product(x, guess)), 2)
    return _shift_up(guess, 1)
