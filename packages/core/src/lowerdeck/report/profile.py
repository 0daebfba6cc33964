"""Where one call's time goes, for each operator of the model."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from tabulate import tabulate

from lowerdeck.backend import Estimate, LayerTime
from lowerdeck.report.costs import by_operator, layer_costs

_LAYERS_TO_PRINT = 25


@dataclass(frozen=True)
class ProfiledLayer:
    op: str
    module: str
    source: str
    kernels: Sequence[str]
    cost: float


@dataclass(frozen=True)
class Profile:
    """The result of `Program.profile`."""

    unit: Literal["seconds", "cycles"]
    """Seconds are measured, and cycles estimated."""
    basis: str
    total: float
    layers: Sequence[ProfiledLayer]
    """The costliest first."""

    @staticmethod
    def measured(steps: Sequence[LayerTime]) -> "Profile":
        layers = (
            ProfiledLayer(**place, cost=sum(step.seconds for step in group))
            for place, group in by_operator(steps)
        )
        total = sum(step.seconds for step in steps)
        return Profile("seconds", "Measured on this machine.", total, _costliest_first(layers))

    @staticmethod
    def estimated(estimate: Estimate) -> "Profile":
        layers = (
            ProfiledLayer(each.op, each.module, each.source, each.kernels, each.cycles)
            for each in layer_costs(estimate)
        )
        basis = f"An estimate. {estimate.basis}"
        return Profile("cycles", basis, estimate.cycles, _costliest_first(layers))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def format_cost(self, cost: float) -> str:
        return f"{cost * 1000:.3f} ms" if self.unit == "seconds" else f"{cost:,.0f} cycles"

    def share(self, cost: float) -> float:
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
