"""What a backend that consumes TOSA builds on. Nothing else in this package is public.

Such a backend gives its `Target` these `RULES`, `DECOMPOSITIONS` and `SCHEMES`, registers those of
the `LOWERINGS` that its hardware has with any further rules, and puts the pass `INTEGERS` after
`quantize`. It can then `encode` legal nodes as a file, and run that on the `ReferenceModel`.
"""

from lowerdeck_tosa.emitter import Encoded, GraphEmitter, Operand, Tensor, encode
from lowerdeck_tosa.reader import Contents, read
from lowerdeck_tosa.reference_model import ReferenceModel
from lowerdeck_tosa.rules import not_quantized
from lowerdeck_tosa.schema import NEAREST, TYPES, Type
from lowerdeck_tosa.schemes import SCHEMES
from lowerdeck_tosa.target import DECOMPOSITIONS, INTEGERS, LOWERINGS, TARGET

RULES = TARGET.rules
"""The general support rules of the `tosa` target."""

__all__ = [
    "DECOMPOSITIONS",
    "INTEGERS",
    "LOWERINGS",
    "NEAREST",
    "RULES",
    "SCHEMES",
    "TYPES",
    "Contents",
    "Encoded",
    "GraphEmitter",
    "Operand",
    "ReferenceModel",
    "Tensor",
    "Type",
    "encode",
    "not_quantized",
    "read",
]
