"""Computes the rounding of a quantized model in float, for a target that cannot quantize there."""

from lowerdeck.ir import Builder, Node, Value, ops
from lowerdeck.ir.builder import Operand
from lowerdeck.passes.rewriting import Replacement, only_in_float, rewrite


def round_to_steps(
    b: Builder, x: Value, scale: Value, zero_point: Operand, low: int, high: int
) -> Value:
    """Round `x` to multiples of `scale` whose integers, with the zero point, lie in a range."""
    steps = b.add(b.round(b.mul(x, b.div(1.0, scale))), zero_point)
    return b.mul(b.sub(b.clamp(steps, low, high), zero_point), scale)


@only_in_float
@rewrite(ops.fake_quantize)
def fake_quantize_by_rounding(b: Builder, node: Node) -> Replacement:
    """Round to the model's own scale in float arithmetic, where the value is not quantized."""
    (x,), quant = node.inputs, node.attrs.to
    if not quant.is_per_tensor:
        return None
    return round_to_steps(b, x, b.tensor(quant.scale, x.dtype), quant.zero_point, *quant.limits)
