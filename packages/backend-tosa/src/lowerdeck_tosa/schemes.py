"""TOSA's quantization schemes, which leave nothing in float."""

from dataclasses import replace

import torch

from lowerdeck.backend import Quantizable, Route, Scheme
from lowerdeck.ir import ops
from lowerdeck.passes import integer
from lowerdeck_tosa.lowerings.layers import resize_fits

# TOSA refuses a float resize whose input may be infinite, which a quantized input cannot be.
_RESIZE = Quantizable(Route.REWRITE, [ops.resize_bilinear], [resize_fits])
_POLICY = replace(integer.POLICY, table=[_RESIZE, *integer.POLICY.table])

SCHEMES = [
    Scheme("int8", torch.int8, policy=_POLICY),
    Scheme("int16x8", torch.int16, policy=_POLICY),
]
"""The quantization schemes of the `tosa` target."""
