"""The conformance kit's models whose sizes depend on data."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.testing.checks import check

_ROWS, _WIDTH = 8, 16
_COUNTS = (3, 0, _ROWS, 1, 0, 5)
"""How many rows each call selects. Small selections follow large ones, to expose stale sizes."""


def _layer(rows: Tensor, weight: Tensor) -> Tensor:
    return F.linear(rows, weight).relu()


def _rewritten(x: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    y = x.clone()
    y[mask] = _layer(x[mask], weight)
    return y


SELECTIONS: Mapping[str, Callable[[Tensor, Tensor, Tensor], Any]] = {
    "returned": lambda x, mask, weight: (_layer(x[mask], weight), mask.nonzero()),
    "rewritten": _rewritten,
    "summed": lambda x, mask, weight: _layer(x[mask], weight).sum(0),
    "counted": lambda x, mask, weight: _layer(x, weight)[: mask.sum().item()],
}
"""Functions of some rows, a mask over those, and a layer's weight."""


def check_selection(name: str, target: str, scheme: str | None, options: Mapping[str, Any]) -> None:
    """Check one of `SELECTIONS` with no row, one and all. A refusal raises `UnsupportedError`."""
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(_WIDTH, _WIDTH, generator=generator) / _WIDTH**0.5
    first, *others = (
        (
            torch.randn(_ROWS, _WIDTH, generator=generator),
            torch.randperm(_ROWS, generator=generator) < count,
        )
        for count in _COUNTS
    )
    check(
        lambda x, mask: SELECTIONS[name](x, mask, weight),
        *first,
        then=others,
        target=target,
        fallbacks=None,
        quantize=scheme,
        options=options,
    )
