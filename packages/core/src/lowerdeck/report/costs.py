"""Adds up a backend's cost estimate for each operator of the model, and formats it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from lowerdeck.backend import Estimate, LayerEstimate, LayerTime
from lowerdeck.report.ports import format_bytes, indented_table

Cost = TypeVar("Cost", LayerEstimate, LayerTime)

_LAYERS_TO_PRINT = 10


@dataclass(frozen=True)
class LayerCost:
    """The estimated cost of one whole operator of the model."""

    op: str
    module: str
    source: str
    kernels: Sequence[str]
    cycles: int
    macs: int


def by_operator(steps: Iterable[Cost]) -> Iterator[tuple[dict[str, Any], list[Cost]]]:
    """Group costs by the model's operator. Yield its location and kernels, and its costs."""
    groups: dict[object, list[Cost]] = {}
    for step in steps:
        groups.setdefault(step.origin.identity, []).append(step)
    for group in groups.values():
        origin, kernels = group[0].origin, (name for step in group for name in step.kernels)
        place = {"op": origin.op, "module": origin.module, "source": origin.source}
        yield {**place, "kernels": list(dict.fromkeys(kernels))}, group


def layer_costs(estimate: Estimate) -> list[LayerCost]:
    return [
        LayerCost(**place, cycles=sum(x.cycles for x in steps), macs=sum(x.macs for x in steps))
        for place, steps in by_operator(estimate.layers)
    ]


def estimate_to_dict(estimate: Estimate) -> dict[str, Any]:
    return {
        "basis": estimate.basis,
        "cycles": estimate.cycles,
        **estimate.figures,
        "layers": list(map(asdict, layer_costs(estimate))),
    }


def format_estimate(estimate: Estimate) -> list[str]:
    """Return the report's lines on an estimate: its totals, and the costliest operators."""
    figures = [_format_figure(name, value) for name, value in estimate.figures.items()]
    lines = [", ".join([f"Estimate: {estimate.cycles:,} cycles", *figures]), f"  {estimate.basis}"]
    layers = sorted(layer_costs(estimate), key=lambda layer: -layer.cycles)
    rows = [
        (f"{layer.cycles:,}", layer.op, layer.module, ", ".join(layer.kernels))
        for layer in layers[:_LAYERS_TO_PRINT]
    ]
    if rows:
        headers = ("cycles", "operator", "module", "runs as")
        lines += indented_table(rows, *headers, colalign=("right",))
    if len(layers) > len(rows):
        lines.append(f"  and {len(layers) - len(rows)} cheaper ones, which `to_dict()` lists")
    return lines


def _format_figure(name: str, value: int) -> str:
    label = name.removesuffix("_bytes").replace("_", " ")
    return f"{label} {format_bytes(value) if name.endswith('_bytes') else format(value, ',')}"
