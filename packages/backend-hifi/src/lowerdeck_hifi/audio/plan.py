"""What an FFT of one length needs: its stages, its table of roots, and its multiplications."""

import math

import torch

ROOT_BITS = 30
"""The fraction bits of a root of unity in an integer transform."""


def complex_size(length: int, is_real: bool) -> int:
    """Return how many complex numbers are transformed. Real samples go in pairs if they can."""
    return length // 2 if is_real and length % 2 == 0 else length


def doubling(length: int) -> int:
    """Return the factor by which the kernel overstates a real signal's bins."""
    return 1 if length % 2 else 2


def radices(size: int) -> tuple[int, ...]:
    """Return the radix of each stage: 4 as often as possible, and then the prime factors."""
    found = []
    for radix in (4, *range(2, size + 1)):
        if size == 1:
            break
        while size % radix == 0:
            found.append(radix)
            size //= radix
    # The first stage rotates nothing, which saves the most with the largest radix.
    return tuple(sorted(found, reverse=True))


def roots(length: int, is_float: bool) -> torch.Tensor:
    """Return the cosine and the sine of -2 pi k / length for each k, as [length, 2]."""
    angles = torch.arange(length, dtype=torch.float64) * (-2 * math.pi / length)
    exact = torch.stack([angles.cos(), angles.sin()], 1)
    if is_float:
        return torch.where(exact.abs() < 1e-14, 0, exact).float()
    return (exact * (1 << ROOT_BITS)).round().int()


def multiplications(length: int, is_real: bool) -> int:
    """Return the real multiplications of one transform."""
    size = complex_size(length, is_real)
    total, done = 4 * (size // 2) if size != length else 0, 1
    for radix in radices(size):
        butterflies = size // radix
        total += 4 * (radix - 1) * (butterflies - butterflies // done)
        total += (radix - 1) ** 2 * butterflies if radix % 2 else 0
        done *= radix
    return total
