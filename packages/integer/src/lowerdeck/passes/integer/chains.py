"""Folds elementwise chains of one input, such as `x * sigmoid(x)`, into one table."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from lowerdeck.ir import Builder, Node, Op, Quantization, Trait, Value, ops
from lowerdeck.passes import Replacement, rewrite, uniform
from lowerdeck.passes.integer.fixed import Fixed, as_quantized, as_signed, quant_of
from lowerdeck.passes.integer.functions import KNOTS, ONE, SPACING, interpolated
from lowerdeck.passes.integer.jumps import ALL_INPUTS, find_jumps, look_up_by_pieces

_MAY_JUMP = (
    ops.floor, ops.ceil, ops.round, ops.floor_div, ops.remainder, ops.cast,
    ops.equal, ops.not_equal, ops.less, ops.less_equal,
)  # fmt: skip
_STEEP_NEAR_ZERO = (ops.log, ops.sqrt, ops.rsqrt, ops.pow, ops.div)
_NEAR_ZERO = torch.arange(-256.0, 257.0, dtype=torch.float64)
"""The int16 inputs that a second table gives an entry each. The first has only five among them."""
_MOST_INTERPOLATION_ERROR = 0.01
"""The share of the result's range by which interpolation may miss."""
_NOTICEABLE_ERROR = 1e-4
"""A table that misses by more than this share is narrowed to the inputs where the result varies."""
_LEAST_MAGNIFICATION = 4
"""Narrowing a table takes three more operators, which a smaller factor would not repay."""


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

    def has(self, *operators: Op) -> bool:
        """Return whether any of these operators is in the chain."""
        return any(node.op in operators for node in self.nodes)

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
    outputs = chain.evaluate(inputs)
    if not chain.has(*_MAY_JUMP) and (gain := _gain(inputs.double(), outputs)):
        return x.times(gain).to(result)
    if len(inputs) == len(KNOTS):
        return _from_16_bit_tables(chain, x, step, signed).to(result)
    outputs = chain.evaluate(_snapped(inputs, source))
    looked_up = as_quantized(b, b.table(x.value, b.constant(signed.quantize(outputs))), signed)
    return Fixed.of(b, looked_up).to(quant_of(node.output))


def _from_16_bit_tables(chain: _Chain, x: Fixed, step: float, result: Quantization) -> Fixed:
    """Look up a chain's results at x, which is first converted to int16 multiples of `step`."""
    (source,), index = chain.sources, x.at(step, torch.int16)

    def outputs_at(indices: torch.Tensor) -> torch.Tensor:
        return _saturated(chain.evaluate(_snapped(indices * step, source)), result)

    low, high = _limits(result)
    if x.value.dtype == torch.int8:
        return interpolated(index, outputs_at(KNOTS), low, high)
    steps, span = outputs_at(ALL_INPUTS) / result.scale, (high - low) / result.scale

    def by_pieces() -> Fixed:
        found = look_up_by_pieces(index, steps, find_jumps(steps), _MOST_INTERPOLATION_ERROR * span)
        return Fixed(x.b, found, result.scale, 2 * ONE)

    if chain.has(*_MAY_JUMP) and (jumps := find_jumps(steps)).any():
        if jumps[ALL_INPUTS.abs() >= _NEAR_ZERO[-1]].any():
            return by_pieces()
        return _from_two_tables(index, outputs_at(KNOTS), outputs_at(_NEAR_ZERO))
    if x.value.dtype == torch.int16 and chain.has(*_STEEP_NEAR_ZERO):
        near_zero = outputs_at(_NEAR_ZERO)
        if _interpolation_error(near_zero) > _MOST_INTERPOLATION_ERROR * (high - low):
            return _from_two_tables(index, outputs_at(KNOTS), near_zero)
    # What is cast from integers never lies between them, where a mask's table has its jump.
    error = 0.0 if _is_cast(source) else _interpolation_error(steps)
    if error > max(_NOTICEABLE_ERROR * span, 1):
        center, gain = _varying_part(steps)
        if gain >= _LEAST_MAGNIFICATION:
            offsets = x.b.sub(index.in_int32().value, center)
            magnified = Fixed(x.b, offsets, gain, 2 * ONE + 1).at(1.0, torch.int16)
            return interpolated(magnified, outputs_at(center + KNOTS / gain), low, high)
        if error > _MOST_INTERPOLATION_ERROR * span:
            return by_pieces()
    return interpolated(index, outputs_at(KNOTS), low, high)


def _varying_part(steps: torch.Tensor) -> tuple[int, int]:
    """Return the middle of the inputs outside which a function is flat, and a factor to magnify by.

    `steps` has its results at `ALL_INPUTS`. The factor stretches those inputs over a whole table.
    """
    first = ALL_INPUTS[(steps - steps[0]).abs() > 0.5][0] - 1
    last = ALL_INPUTS[(steps - steps[-1]).abs() > 0.5][-1] + 1
    return int(first + last) // 2, min(2 * ONE // int(last - first + 2), SPACING)


def _is_cast(source: Value) -> bool:
    """Return whether a value was cast from integers or booleans, and since then only moved."""
    while moved := source.made_by(ops.reshape, ops.transpose, ops.slice, ops.broadcast):
        source = moved.inputs[0]
    return source.made_by(ops.cast) is not None


def _snapped(inputs: torch.Tensor, source: Value) -> torch.Tensor:
    """Round a table's inputs that should be integers, as `(1 - mask) * -1e30` needs them exact."""
    whole = inputs.round()
    if _is_cast(source) and inputs[1] - inputs[0] < 0.25:
        return whole
    return torch.where(torch.isclose(inputs, whole, rtol=1e-6, atol=0), whole, inputs)


def _gain(inputs: torch.Tensor, outputs: torch.Tensor) -> float | None:
    """Return the positive factor by which the outputs are a multiple of the inputs, if they are."""
    far = inputs.abs().argmax()
    gain = float(outputs[far] / inputs[far])
    is_linear = 0 < gain < torch.inf and torch.allclose(outputs, inputs * gain, rtol=1e-6, atol=0)
    return gain if is_linear else None


def _limits(quant: Quantization) -> tuple[float, float]:
    low, high = ((limit - quant.zero_point) * quant.scale for limit in quant.limits)
    return low, high


def _saturated(outputs: torch.Tensor, result: Quantization) -> torch.Tensor:
    return outputs.nan_to_num(0.0).clamp(*_limits(result))


def _interpolation_error(outputs: torch.Tensor) -> float:
    """Return how far a table would miss a function's outputs at some successive int16 inputs."""
    knots = outputs[None, None, ::SPACING]
    covered = (knots.numel() - 1) * SPACING + 1
    lines = F.interpolate(knots, covered, mode="linear", align_corners=True).flatten()
    return float((lines - outputs[:covered]).abs().max())


def _from_two_tables(x: Fixed, outputs: torch.Tensor, near_zero: torch.Tensor) -> Fixed:
    """Look up f(clamp(x)) exactly in a table for `_NEAR_ZERO`, and add f(x) - f(clamp(x))."""
    beyond = outputs - torch.where(KNOTS < 0, near_zero[0], near_zero[-1])
    beyond[KNOTS.abs() <= _NEAR_ZERO[-1]] = 0
    # Magnifying x saturates it, which is the clamp.
    tables = (x.at(x.scale / SPACING, torch.int16), near_zero), (x, beyond)
    inner, outer = (
        interpolated(index, entries, float(entries.min()), float(entries.abs().max()) or 1.0)
        for index, entries in tables
    )
    return inner + outer
