"""A quantization scheme: the types that a name such as `int8` selects on one target."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from lowerdeck.backend.policy import Policy
from lowerdeck.ir import Quantization


@dataclass(frozen=True)
class Scheme:
    """A name that `ld.Quantize` takes, the types that it selects, and the target's policy."""

    name: str
    activations: torch.dtype | None = None
    """The type of calibrated activations; int16 ones are symmetric. None leaves them float."""
    is_dynamic: bool = False
    """Whether the input of each layer is quantized to int8 at run time."""
    weights: Sequence[Quantization] = (Quantization(torch.int8, axis=0),)
    """Formats for a layer's weights, without scales. The first that the target takes is used."""
    policy: Policy = field(default_factory=Policy)
    """Which operators the target runs in these types."""
