"""Folds elementwise chains of one input, such as `x * sigmoid(x)`, into one table."""

from dataclasses import dataclass, field

import torch

from lowerdeck.ir import Builder, Node, Quantization, Trait, Value, ops
from lowerdeck.passes import Replacement, rewrite, uniform
from lowerdeck.passes.integer.fixed import Fixed, as_quantized, as_signed, quant_of
from lowerdeck.passes.integer.functions import KNOTS, ONE, SPACING, interpolate


@dataclass
class _Chain:
    """Elementwise nodes that together compute a function of one quantized value."""

    sources: set[Value] = field(default_factory=set)
    nodes: dict[Node, None] = field(default_factory=dict)
    """The nodes of the chain, in running order."""

    def trace(self, node: Node) -> bool:
        """Add a node and the float nodes that feed it, and return whether they form a chain."""
        if Trait.ELEMENTWISE not in node.op.traits:
            return False
        for x in node.inputs:
            if x.is_constant:
                is_link = uniform(x) is not None
            elif x.quant:
                self.sources.add(x)
                is_link = len(self.sources) == 1 and x.shape == node.output.shape
            else:
                is_link = bool(x.producer and (x.producer in self.nodes or self.trace(x.producer)))
            if not is_link:
                return False
        self.nodes[node] = None
        return True

    def evaluate(self, inputs: torch.Tensor) -> torch.Tensor:
        results = dict.fromkeys(self.sources, inputs.float())
        for node in self.nodes:
            operands = [
                _dequantized(x).flatten()[:1] if x.is_constant else results[x] for x in node.inputs
            ]
            results[node.output] = node.op.reference(*operands, **vars(node.attrs))
        return results[node.output].double()


def _dequantized(constant: Value) -> torch.Tensor:
    data = constant.real_data
    assert data is not None
    return data


@rewrite(Trait.ELEMENTWISE)
def chain_by_table(b: Builder, node: Node) -> Replacement:
    """Replace an elementwise chain by one table, or by a rescale if it only scales its input."""
    result, chain = node.output.quant, _Chain()
    if not result or not node.output.type.is_static or not chain.trace(node) or not chain.sources:
        return None
    (source,) = chain.sources
    if source.shape != node.output.shape or (node.op is ops.clamp and len(chain.nodes) == 1):
        return None
    x, signed = Fixed.of(b, source), as_signed(result)
    if x.value.dtype == signed.dtype == torch.int8:
        inputs = (torch.arange(-128.0, 128.0) - x.zero_point) * x.scale
    else:
        # Each int8 input gets an entry of its own, so only 16-bit inputs are interpolated.
        step = x.scale / SPACING if x.value.dtype == torch.int8 else x.scale * x.bound / (ONE + 1)
        inputs = KNOTS * step
    if gain := _gain(inputs.double(), chain.evaluate(inputs)):
        return x.times(gain).to(result)
    outputs = chain.evaluate(_snapped(inputs, source))
    if len(inputs) == len(KNOTS):
        return _interpolated(x.at(step, torch.int16), outputs, signed).to(result)
    looked_up = as_quantized(b, b.table(x.value, b.constant(signed.quantize(outputs))), signed)
    return Fixed.of(b, looked_up).to(quant_of(node.output))


def _snapped(inputs: torch.Tensor, source: Value) -> torch.Tensor:
    """Round a table's inputs that should be integers, as `(1 - mask) * -1e30` needs them exact."""
    while moved := source.made_by(ops.reshape, ops.transpose, ops.slice, ops.broadcast):
        source = moved.inputs[0]
    whole = inputs.round()
    if source.made_by(ops.cast) and inputs[1] - inputs[0] < 0.25:
        return whole
    return torch.where(torch.isclose(inputs, whole, rtol=1e-6, atol=0), whole, inputs)


def _gain(inputs: torch.Tensor, outputs: torch.Tensor) -> float | None:
    """Return the positive factor by which the outputs are a multiple of the inputs, if they are."""
    far = inputs.abs().argmax()
    gain = float(outputs[far] / inputs[far])
    is_linear = 0 < gain < torch.inf and torch.allclose(outputs, inputs * gain, rtol=1e-6, atol=0)
    return gain if is_linear else None


def _interpolated(x: Fixed, outputs: torch.Tensor, result: Quantization) -> Fixed:
    """Look up int16 values in an interpolated table that has these outputs at `KNOTS`."""
    low, high = ((limit - result.zero_point) * result.scale for limit in result.limits)
    outputs = outputs.nan_to_num(0.0).clamp(low, high)
    # The difference between two neighbouring entries must fit in 16 bits too.
    scale = max(-low / (ONE + 1), high / ONE, float(outputs.diff().abs().max()) / (ONE - 1))
    return Fixed(x.b, interpolate(x.b, x.value, outputs / scale), scale, ONE + 1)
