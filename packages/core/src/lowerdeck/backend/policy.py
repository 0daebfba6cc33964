"""A target's quantization policy: which operators it runs quantized, and how."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.backend.support import SupportRule
from lowerdeck.ir import Node, Op, Quantization, Trait
from lowerdeck.passes import Rewrite


class Floats(enum.Enum):
    """Where a target computes in float, which decides how much of a model is quantized."""

    NATIVE = enum.auto()
    """The target computes in float too. Layers are quantized, and other operators only where that
    saves a conversion.
    """
    FALLBACK = enum.auto()
    """Only the target's fallback computes in float. Every operator that can be is quantized, and so
    is state. Inputs and outputs stay float unless the user asks for integers.
    """
    NONE = enum.auto()
    """The target has no floats. Even inputs and outputs are quantized, unless `io` is "float"."""


class Route(enum.Enum):
    """How a quantized node reaches the target."""

    LOWERING = enum.auto()
    """A lowering emits the node, which is quantized only if that lowering's rules accept it."""
    REWRITE = enum.auto()
    """A pass of the target rewrites the node with integer operators after `quantize`, and folds
    each chain of elementwise functions into one table. The node is not decomposed before that.
    """
    DECOMPOSE = enum.auto()
    """A pass of the target rewrites the node with integer operators. If the target refuses it in
    float, it is decomposed before calibration, so that each part gets its own range.
    """


@dataclass(frozen=True)
class Quantizable:
    """One row of a policy's table: some operators that may be quantized, and on what conditions."""

    route: Route
    operators: Sequence[Op | Trait] = ()
    """The operators of the row. A trait includes all that have it, and an empty list all."""
    rules: Sequence[SupportRule] = ()
    """Conditions on the node, which is still in float when they are checked."""

    def covers(self, op: Op) -> bool:
        """Return whether the row lists the operator, whatever its rules say."""
        return not self.operators or any(
            each in op.traits if isinstance(each, Trait) else each is op for each in self.operators
        )

    def accepts(self, node: Node) -> bool:
        """Return whether the row lists a node's operator, and the node meets the row's rules."""
        return self.covers(node.op) and not any(rule.check(node) for rule in self.rules)


def _no_exceptions(node: Node) -> torch.dtype | None:
    return None


def _as_calibrated(node: Node, calibrated: Quantization) -> Quantization:
    return calibrated


@dataclass(frozen=True)
class Policy:
    """What a target runs quantized. The quantizer asks a target nothing else.

    The default suits a target that has floats, and lowerings that accept quantized nodes.
    """

    table: Sequence[Quantizable] = (Quantizable(Route.LOWERING),)
    """The first row that accepts a node applies. A node that no row accepts stays float."""
    floats: Floats = Floats.NATIVE
    result_type: Callable[[Node], torch.dtype | None] = _no_exceptions
    """Makes exceptions for a node: `torch.int16` widens its result, and `torch.float32` leaves it
    in float unless the user's `precision` names it. None gives it the scheme's type.
    """
    preparations: Sequence[Rewrite] = ()
    """Rewrites that are applied before calibration, to each node that is to be quantized."""
    quantizes_constants: bool = True
    """If false, biases and constant operands stay float32, for the target's rewrites to fold."""
    for_integer_io: Policy | None = None
    """The policy that replaces this one when the user asks for integer inputs and outputs."""
    result_scale: Callable[[Node, Quantization], Quantization] = _as_calibrated
    """Returns the quantization of a node's result, given the calibrated one. It is for kernels
    whose results have a fixed scale.
    """
    prefers_one_scale: Callable[[Node], bool] = lambda node: False
    """Says which nodes of one operand run faster if it has the scale of their result. Where that
    clips neither, the quantizer gives both one range, chosen from the values of both.
    """

    def route(self, node: Node) -> Route | None:
        """Return how a float node would reach the target quantized, or None if it cannot."""
        return next((row.route for row in self.table if row.accepts(node)), None)

    def refusals(self, node: Node) -> list[str]:
        """Return the rules that keep a node in float, from the row where it breaks the fewest."""
        broken = (
            [text for rule in row.rules if (text := rule.refusal(node))]
            for row in self.table
            if row.covers(node.op)
        )
        return min(broken, key=len, default=[])
