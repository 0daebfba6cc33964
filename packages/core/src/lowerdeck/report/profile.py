"""The time of one call, divided among the operators of the model."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tabulate import tabulate

from lowerdeck.backend import Estimate, LayerTime
from lowerdeck.report.costs import by_operator, layer_costs

_LAYERS_TO_PRINT = 25


@dataclass(frozen=True)
class ProfiledLayer:
    """The cost of one operator of the model, in the unit of its profile."""

    op: str
    module: str
    source: str
    kernels: Sequence[str]
    cost: float


@dataclass(frozen=True)
class Profile:
    """The cost of one call, in total and for each operator. `Program.profile` returns it."""

    unit: Literal["seconds", "cycles"]
    """The unit of all costs. Seconds are measured, and cycles are estimated."""
    basis: str
    """A statement of how the costs were obtained."""
    total: float
    layers: Sequence[ProfiledLayer]
    """The operators, the costliest first."""

    @staticmethod
    def measured(steps: Sequence[LayerTime]) -> "Profile":
        """Return the profile of a runner's measurements."""
        layers = (
            ProfiledLayer(**place, cost=sum(step.seconds for step in group))
            for place, group in by_operator(steps)
        )
        total = sum(step.seconds for step in steps)
        return Profile("seconds", "Measured on this machine.", total, _costliest_first(layers))

    @staticmethod
    def estimated(estimate: Estimate) -> "Profile":
        """Return the profile of a backend's estimate."""
        layers = (
            ProfiledLayer(each.op, each.module, each.source, each.kernels, each.cycles)
            for each in layer_costs(estimate)
        )
        basis = f"An estimate. {estimate.basis}"
        return Profile("cycles", basis, estimate.cycles, _costliest_first(layers))

    def to_dict(self) -> dict[str, Any]:
        """Return the profile as a dict that JSON can hold."""
        return asdict(self)

    def format_cost(self, cost: float) -> str:
        """Return a cost as text, with its unit."""
        return f"{cost * 1000:.3f} ms" if self.unit == "seconds" else f"{cost:,.0f} cycles"

    def share(self, cost: float) -> float:
        """Return a cost as a fraction of the total."""
        return cost / self.total if self.total else 0.0

    def __str__(self) -> str:
        shown, rest = self.layers[:_LAYERS_TO_PRINT], self.layers[_LAYERS_TO_PRINT:]
        rows = [
            (
                self.format_cost(each.cost),
                f"{self.share(each.cost):.1%}",
                each.op,
                each.module,
                each.source.rpartition("/")[2] if each.source.rpartition(":")[2].isdigit() else "",
                ", ".join(each.kernels),
            )
            for each in shown
        ]
        headers = ("", "share", "operator", "module", "source", "runs as")
        table = tabulate(
            rows, headers, "plain", disable_numparse=True, colalign=["right"] * 2 * bool(rows)
        )
        lines = [f"One call takes {self.format_cost(self.total)}. {self.basis}", table]
        if rest:
            lines.append(f"{len(rest)} more take {self.format_cost(sum(x.cost for x in rest))}.")
        return "\n".join(lines)


def _costliest_first(layers: Iterable[ProfiledLayer]) -> list[ProfiledLayer]:
    return sorted(layers, key=lambda layer: -layer.cost)
