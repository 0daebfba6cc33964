"""The passes that compile a legalized module with Vela, and write it in one of the formats."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from lowerdeck.backend import Compilation, Estimate, LayerEstimate
from lowerdeck.ir import Builder, Node, Origin, ops
from lowerdeck.passes import Pass, Pipeline
from lowerdeck_ethosu import emitter
from lowerdeck_ethosu.details import details_of
from lowerdeck_ethosu.formats.container import Container
from lowerdeck_ethosu.options import system_of
from lowerdeck_ethosu.region_compiler import compile_regions
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import driver, schedule_search
from lowerdeck_tosa.api import Encoded

_ESTIMATE_BASIS = (
    "Vela's estimate for the NPU, plus one cycle for each instruction that a cost model expects of "
    "{kernels} on a Cortex-M55. It is not a measurement."
)
_WITH_MACS = (ops.conv, ops.conv_transpose, ops.linear, ops.matmul)
_IO_ORIGIN = Origin("inputs and outputs")


class Build:
    """The state of one compilation.

    All regions are compiled before any is emitted, because they share the SRAM.
    """

    _system: System

    def __init__(self, container: Container) -> None:
        self._container = container
        self._graphs: list[Encoded] = []

    def passes(self) -> Sequence[Pass[Compilation]]:
        pipeline = Pipeline(self._container.passes())
        pipeline.insert_before("partition", Pass("state-outputs", _separate_state_from_outputs))
        pipeline.insert_after("partition", Pass("vela", self._compile, self._format_schedules))
        return [*pipeline, Pass("estimate", self._estimate, _format_cycles)]

    def _compile(self, compilation: Compilation) -> None:
        self._system = system = system_of(compilation)
        goal = schedule_search.Goal(
            compilation.optimize,
            compilation.options["sram_budget"],
            system.sram_limit,
            functools.partial(self._total_sram, compilation),
        )
        regions = self._container.regions
        for region in regions:
            emitter.order_loop_outputs(region)
        chosen = compile_regions(regions, compilation, system, goal)
        self._graphs = [graph for graph, _ in chosen]
        self._fill(compilation, [stream for _, stream in chosen])

    def _fill(self, compilation: Compilation, streams: Sequence[driver.Compiled]) -> None:
        for region, stream in zip(self._container.regions, streams, strict=True):
            assert len(stream.inputs) == len(region.inputs), "Vela dropped an input"
        self._container.fill(streams, details_of(compilation, self._system, streams))

    def _total_sram(self, compilation: Compilation, streams: Sequence[driver.Compiled]) -> int:
        """Return the size of all that the memory mode puts in SRAM, with these streams."""
        self._fill(compilation, streams)
        footprint = self._container.footprint(compilation)
        areas = {
            "const": footprint.constant_bytes,
            "arena": footprint.arena_bytes,
            "cache": self._container.fast_scratch_bytes,
        }
        return sum(size for area, size in areas.items() if self._system.memory_of(area) == "Sram")

    def _estimate(self, compilation: Compilation) -> None:
        artifact, system, container = compilation.artifact, self._system, self._container
        assert artifact
        runs = dict(ops.nodes_with_runs(compilation.module.methods["forward"].graph))
        streams, on_cpu = container.streams, list(self._cpu_layers(runs))
        calls = [runs[region.nodes[0]] for region in container.regions]
        npu_cycles = sum(count * each.cycles for count, each in zip(calls, streams, strict=True))
        cpu_cycles = sum(layer.cycles for layer in on_cpu)
        figures = {
            "npu_cycles": npu_cycles,
            "cpu_cycles": cpu_cycles,
            "sram_bytes": self._total_sram(compilation, streams),
            "flash_bytes": sum(len(each.constants) + len(each.commands) for each in streams),
            "npu_scratch_bytes": container.scratch_bytes,
            "npu_fast_scratch_bytes": container.fast_scratch_bytes,
        }
        basis = _ESTIMATE_BASIS.format(kernels=container.cpu_rates.kernels)
        settings = {
            "format": compilation.options["format"],
            "system_config": system.config,
            "memory_mode": system.memory_mode,
        }
        compilation.artifact = replace(
            artifact,
            estimate=Estimate(
                basis, npu_cycles + cpu_cycles, figures, [*self._npu_layers(calls), *on_cpu]
            ),
            settings={**settings, **artifact.settings},
        )

    def _npu_layers(self, calls: Sequence[int]) -> Iterator[LayerEstimate]:
        """Yield the cost of each of the NPU's operations, given how often each region is called."""
        for graph, stream, count in zip(self._graphs, self._container.streams, calls, strict=True):
            for step in stream.operations:
                cycles, macs = count * step.cycles, count * step.macs
                yield LayerEstimate(_origin(graph, step), [step.kind], cycles, macs)

    def _cpu_layers(self, runs: Mapping[Node, int]) -> Iterator[LayerEstimate]:
        """Yield the cost of each node that no region holds, given how often each runs."""
        on_npu = {node for region in self._container.regions for node in region.nodes}
        for node, count in runs.items():
            if node in on_npu or node.subgraphs:
                continue
            if cycles := count * self._container.cpu_rates.instructions(node):
                macs = count * node.arithmetic if node.op in _WITH_MACS else 0
                yield LayerEstimate(node.origin, [f"{node.op.name} on the CPU"], cycles, macs)

    def _format_schedules(self, compilation: Compilation) -> str:
        return "\n".join(
            f"{best.schedule}: {best.cycles} cycles, {best.sram_bytes} bytes of SRAM"
            for best in self._container.streams
        )


def _format_cycles(compilation: Compilation) -> str:
    assert compilation.artifact
    assert compilation.artifact.estimate
    return "\n".join(
        f"{layer.cycles:>12} {layer.kernels[0]} for {layer.origin.op} {layer.origin.module}"
        for layer in compilation.artifact.estimate.layers
    )


def _origin(graph: Encoded, operation: driver.Operation) -> Origin:
    if operation.source is None:
        return _IO_ORIGIN
    return graph.origins.get(graph.operator_names[operation.source], _IO_ORIGIN)


def _separate_state_from_outputs(compilation: Compilation) -> None:
    """Copy each state update that is also an output of the model, so that the two are separate.

    The NPU writes the second copy at no cost.
    """
    for graph in compilation.module.graphs:
        updates = {
            state: Builder(graph).reinterpret(value, to=value.quant)
            if value in graph.outputs and value.producer
            else value
            for state, value in graph.updates.items()
        }
        graph.set_results(graph.outputs, updates)
