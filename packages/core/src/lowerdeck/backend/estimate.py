"""What a backend can tell of a file's cost: estimated, or measured by its runner."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lowerdeck.ir import Origin


@dataclass(frozen=True)
class LayerEstimate:
    """The cost of some of the work of one operator of the model."""

    origin: Origin
    kernels: Sequence[str]
    """The target's operations or library functions that do it."""
    cycles: int
    macs: int = 0


@dataclass(frozen=True)
class Estimate:
    basis: str
    """One sentence on where the cycles come from, and how far to trust them."""
    cycles: int
    figures: Mapping[str, int] = field(default_factory=dict)
    """Further totals. A name that ends in `_bytes` is printed as a size."""
    layers: Sequence[LayerEstimate] = ()
    """In the order of execution. The report adds up the entries of one operator."""


@dataclass(frozen=True)
class LayerTime:
    """The measured time of some of the work of one operator of the model."""

    origin: Origin
    kernels: Sequence[str]
    seconds: float
