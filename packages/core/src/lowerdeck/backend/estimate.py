"""The cost of running a compiled file, as its backend estimates it or its runner measures it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lowerdeck.ir import Origin


@dataclass(frozen=True)
class LayerEstimate:
    """The estimated cost of an operator of the model, or of a part of one."""

    origin: Origin
    kernels: Sequence[str]
    """The names of the target's operations or library functions that do this work."""
    cycles: int
    macs: int = 0


@dataclass(frozen=True)
class Estimate:
    """A backend's estimate of the cost of one call."""

    basis: str
    """One sentence that says how the cycles were estimated, and how far to trust them."""
    cycles: int
    figures: Mapping[str, int] = field(default_factory=dict)
    """Further totals, by name. A name that ends in `_bytes` is printed as a size."""
    layers: Sequence[LayerEstimate] = ()
    """The costs in order of execution. The report adds up the entries of each operator."""


@dataclass(frozen=True)
class LayerTime:
    """The measured time of an operator of the model, or of a part of one."""

    origin: Origin
    kernels: Sequence[str]
    seconds: float
