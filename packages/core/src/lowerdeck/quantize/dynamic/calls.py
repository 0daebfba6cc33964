"""Runs the float graphs on a dynamic scheme's calibration batches."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Graph, Module, Node, State, Value, run_graph
from lowerdeck.quantize.calibration.batches import batches_by_method, checked_batch, graph_inputs
from lowerdeck.quantize.options import Quantize

Watcher = Callable[[Value, torch.Tensor], None]


@dataclass(frozen=True)
class Call:
    """One calibration batch, and the method that it is for."""

    module: Module
    method: str
    number: int
    batch: Any

    @property
    def graph(self) -> Graph:
        return self.module.methods[self.method].graph

    def run(
        self, state: dict[State, torch.Tensor], watched: Collection[Value], see: Watcher
    ) -> list[torch.Tensor]:
        """Run the call, show `see` the tensor of each watched value, and return the outputs."""
        graph, ports = self.graph, self.module.methods[self.method].inputs

        def observe(node: Node, results: list[torch.Tensor]) -> None:
            show(zip(node.outputs, results, strict=True))

        def show(pairs: Iterator[tuple[Value, torch.Tensor]]) -> None:
            for value, tensor in pairs:
                if value in watched:
                    see(value, tensor)

        try:
            inputs = graph_inputs(ports, checked_batch(ports, self.batch))
            show(zip(graph.inputs, inputs, strict=True))
            show((value, state.get(held, held.initial)) for value, held in graph.states.items())
            return run_graph(graph, inputs, state, observe)
        except (LowerdeckError, IndexError, RuntimeError) as error:
            raise LowerdeckError(
                f"Calibration batch {self.number} cannot be used. {error}"
            ) from error


def calibration_calls(options: Quantize, module: Module) -> list[Call]:
    """Return the calls to calibrate on, in the order of the methods. They share one state."""
    if options.calibration is None:
        return []
    calls = [
        Call(module, name, number, batch)
        for name, batches in batches_by_method(options.calibration, list(module.methods)).items()
        for number, batch in enumerate(batches, 1)
    ]
    if not calls:
        raise LowerdeckError(
            "The calibration data is empty. Give a few batches of typical inputs, or leave "
            "`calibration` out; a generator is used up after one compile."
        )
    return calls
