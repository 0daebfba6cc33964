"""The lowering of nearest upsampling, in the one form of RESIZE that every NPU accepts."""

from lowerdeck.backend import lowering
from lowerdeck.ir import Node
from lowerdeck_ethosu import operators
from lowerdeck_ethosu.emitter import NpuEmitter
from lowerdeck_tosa.api import NEAREST


@lowering(operators.repeat_pixels)
def repeat_pixels(out: NpuEmitter, node: Node) -> None:
    # Sample i lies at the centre of its pixel: at (2 * i + 1 - factor) / (2 * factor).
    factors = node.attrs.factors
    scale = out.shape(number for factor in factors for number in (2 * factor, 2))
    offset, border = (out.shape(sign * (factor - 1) for factor in factors) for sign in (-1, 1))
    out.result(node, "RESIZE", *node.inputs, scale, offset, border, mode=NEAREST)
