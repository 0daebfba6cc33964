"""A compile that has stopped after `quantize`, so that its result can be judged and tried anew."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lowerdeck.backend import Compilation
from lowerdeck.ir import Graph
from lowerdeck.passes import Pipeline
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.quality.layer_noise import Simulation
from lowerdeck.quantize.quantizer import Adjustments, Quantizer
from lowerdeck.quantize.self_check.raising import Raised
from lowerdeck.quantize.summary import Mend


@dataclass(frozen=True)
class Plan:
    """How to quantize a model: the user's options, and what the compile has changed about them."""

    options: Quantize
    adjustments: Adjustments = field(default_factory=Adjustments)

    def with_mend(self, mend: Mend, raised: Raised | None = None, **options: Any) -> "Plan":
        """Return this plan with one more mend, which raises nodes or changes options."""
        before = self.adjustments
        after = replace(
            before, raised={**before.raised, **(raised or {})}, mends=[*before.mends, mend]
        )
        return Plan(replace(self.options, **options) if options else self.options, after)

    def adjusted(self, **changes: Any) -> "Plan":
        """Return this plan with other values for some of its adjustments."""
        return Plan(self.options, replace(self.adjustments, **changes))


@dataclass(frozen=True)
class Trial:
    """A model that is compiled as far as its quantized graphs."""

    plan: Plan
    compilation: Compilation
    quantizer: Quantizer
    remaining_passes: Pipeline[Compilation]
    examples: Mapping[str, Sequence[Any]]
    """The flat example inputs of each method that has some."""

    @property
    def simulations(self) -> Mapping[str, Simulation]:
        return self.quantizer.simulations

    @property
    def float_graphs(self) -> dict[str, Graph]:
        return {name: simulation.graph for name, simulation in self.simulations.items()}

    @property
    def quantized_graphs(self) -> dict[str, Graph]:
        return {name: method.graph for name, method in self.compilation.module.methods.items()}


Attempt = Callable[[Plan], Trial]
"""Compiles the model by a plan, as far as its quantized graphs."""
