"""The cost of each operator of the model, and of the whole, as a backend estimates it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from lowerdeck.backend import Estimate, LayerEstimate
from lowerdeck.report.ports import format_bytes

_LAYERS_TO_PRINT = 10


@dataclass(frozen=True)
class LayerCost:
    op: str
    module: str
    source: str
    kernels: Sequence[str]
    cycles: int
    macs: int


def layer_costs(estimate: Estimate) -> list[LayerCost]:
    """One entry for each operator of the model, however many steps it became."""
    groups: dict[object, list[LayerEstimate]] = {}
    for step in estimate.layers:
        groups.setdefault(step.origin.identity, []).append(step)
    return [
        LayerCost(
            op=steps[0].origin.op,
            module=steps[0].origin.module,
            source=steps[0].origin.source,
            kernels=list(dict.fromkeys(name for step in steps for name in step.kernels)),
            cycles=sum(step.cycles for step in steps),
            macs=sum(step.macs for step in steps),
        )
        for steps in groups.values()
    ]


def estimate_to_dict(estimate: Estimate) -> dict[str, Any]:
    return {
        "basis": estimate.basis,
        "cycles": estimate.cycles,
        **estimate.figures,
        "layers": list(map(asdict, layer_costs(estimate))),
    }


def format_estimate(estimate: Estimate) -> list[str]:
    figures = [_format_figure(name, value) for name, value in estimate.figures.items()]
    lines = [", ".join([f"Estimate: {estimate.cycles:,} cycles", *figures]), f"  {estimate.basis}"]
    layers = sorted(layer_costs(estimate), key=lambda layer: -layer.cycles)
    rows = [
        (f"{layer.cycles:,}", layer.op, layer.module, ", ".join(layer.kernels))
        for layer in layers[:_LAYERS_TO_PRINT]
    ]
    if rows:
        headers = ("cycles", "operator", "module", "runs as")
        table = tabulate(rows, headers, "plain", disable_numparse=True, colalign=("right",))
        lines += [f"  {line}" for line in table.splitlines()]
    if len(layers) > len(rows):
        lines.append(f"  and {len(layers) - len(rows)} cheaper ones, which `to_dict()` lists")
    return lines


def _format_figure(name: str, value: int) -> str:
    label = name.removesuffix("_bytes").replace("_", " ")
    return f"{label} {format_bytes(value) if name.endswith('_bytes') else format(value, ',')}"
