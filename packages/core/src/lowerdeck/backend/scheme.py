"""What a target means by a quantization scheme."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Node, Quantization
from lowerdeck.passes import Rewrite


def _never(node: Node) -> bool:
    return False


@dataclass(frozen=True)
class Scheme:
    """One of the names that `ld.Quantize` takes, as data for the shared `quantize` pass."""

    name: str
    activations: torch.dtype | None = None
    """The type of calibrated activations; int16 ones are symmetric. None leaves them float."""
    is_dynamic: bool = False
    """The input of each layer is quantized to int8 at run time."""
    weights: Sequence[Quantization] = (Quantization(torch.int8, axis=0),)
    """Forms of a layer's weights, less their scales. The first that the target takes is used."""
    is_integer_only: bool = False
    """Every operator is quantized, loops are unrolled, and state is stored quantized.

    Otherwise layers are, and what lies between them, as far as the target's rules accept that.
    """
    has_integer_forms: bool = False
    """The target rewrites whatever is quantized, so its rules are not asked, and loops are
    unrolled. `is_integer_only` implies this.
    """
    has_integer_ends: bool = False
    """Inputs and outputs are quantized unless the user asks for float ones."""
    has_tables: bool = False
    """Values inside an elementwise chain of one input stay float32, for a table to replace."""
    keeps_float_constants: bool = False
    """Biases and the constant operands of arithmetic stay float32, for the target to fold."""
    decompositions: Sequence[Rewrite] = ()
    """Applied before calibration wherever they match, so that the pieces get their own ranges."""
    keeps_whole: Callable[[Node], bool] = _never
    """Whether a node that the target refuses in float is to be quantized whole, not in pieces."""
    is_wide: Callable[[Node], bool] = _never
    """Whether a node's result takes 16 bits, even under an 8-bit scheme."""
    stays_float: Callable[[Node], bool] = _never
    """Whether a node is better left alone, though the target could quantize it."""
    is_worthwhile: Callable[[Node], bool] = _never
    """Whether a node gains enough to be quantized even among floats, as a layer is."""
    with_integer_io: Scheme | None = None
    """Takes this one's place when the user asks for integer inputs and outputs."""

    @property
    def takes_any_node(self) -> bool:
        return self.is_integer_only or self.has_integer_forms
