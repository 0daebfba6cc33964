"""The passes that compile a legalized module with Vela and write it as a `.pte`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowerdeck.backend import Compilation, Estimate, LayerEstimate
from lowerdeck.ir import Builder, Origin
from lowerdeck.passes import Pass, Pipeline
from lowerdeck.pte import Delegate, PteBuild
from lowerdeck_ethosu import blob, emitter
from lowerdeck_ethosu.options import system_of
from lowerdeck_ethosu.region_compiler import compile_regions
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela import driver, schedule_search
from lowerdeck_tosa.api import Encoded

_MOST_PORTS = 1 << 16
_ESTIMATE_BASIS = (
    "Vela's estimate for the NPU alone, not a measurement. CPU kernels are not counted."
)
_IO_ORIGIN = Origin("inputs and outputs")


@dataclass(frozen=True)
class _CompiledRegion:
    tosa: Encoded
    compiled: driver.Compiled


class Build:
    """The state of one compilation.

    All regions are compiled before any is emitted, because they share the SRAM.
    """

    _system: System

    def __init__(self) -> None:
        self._delegated: dict[int, _CompiledRegion] = {}
        self._container = PteBuild(
            Delegate(
                blob.DELEGATE_ID,
                lambda region, *_: blob.write(self._delegated[id(region)].compiled.as_blob()),
                _MOST_PORTS,
                compile_specs=lambda region: _specs(self._delegated[id(region)].compiled),
                input_type=emitter.delegate_io_type,
                copies_inputs=True,
            )
        )

    def passes(self) -> Sequence[Pass[Compilation]]:
        pipeline = Pipeline(self._container.passes())
        pipeline.insert_before("partition", Pass("state-outputs", _separate_state_from_outputs))
        pipeline.insert_after("partition", Pass("vela", self._compile, self._format_schedules))
        pipeline.insert_after("serialize", Pass("estimate", self._estimate, self._format_cycles))
        return list(pipeline)

    def _compile(self, compilation: Compilation) -> None:
        self._system = system = system_of(compilation)
        goal = schedule_search.Goal(
            compilation.optimize, compilation.options["sram_budget"], system.sram_limit
        )
        regions = self._container.regions
        for region in regions:
            emitter.order_loop_outputs(region)
        chosen = compile_regions(regions, compilation, system, goal)
        for region, (tosa, best) in zip(regions, chosen, strict=True):
            assert len(best.inputs) == len(region.inputs), "Vela dropped an input"
            self._delegated[id(region)] = _CompiledRegion(tosa, best)

    def _estimate(self, compilation: Compilation) -> None:
        artifact, system = compilation.artifact, self._system
        assert artifact
        results = [each.compiled for each in self._delegated.values()]
        scratch = max((each.scratch_bytes for each in results), default=0)
        fast_scratch = max((each.fast_scratch_bytes for each in results), default=0)
        constants = sum(len(each.constants) for each in results)
        figures = {
            "sram_bytes": max((each.sram_bytes for each in results), default=0),
            "flash_bytes": constants + sum(len(each.commands) for each in results),
            "npu_scratch_bytes": scratch,
            "npu_fast_scratch_bytes": fast_scratch,
        }
        compilation.artifact = replace(
            artifact,
            memory=replace(
                artifact.memory,
                scratch_bytes=scratch + fast_scratch,
                constant_bytes=artifact.memory.constant_bytes + constants,
            ),
            estimate=Estimate(
                _ESTIMATE_BASIS, sum(each.cycles for each in results), figures, self._layers()
            ),
            settings={"system_config": system.config, "memory_mode": system.memory_mode},
        )

    def _layers(self) -> list[LayerEstimate]:
        return [
            LayerEstimate(_origin(each.tosa, step), [step.kind], step.cycles, step.macs)
            for each in self._delegated.values()
            for step in each.compiled.operations
        ]

    def _format_schedules(self, compilation: Compilation) -> str:
        return "\n".join(
            f"{best.schedule}: {best.cycles} cycles, {best.sram_bytes} bytes of SRAM"
            for best in (each.compiled for each in self._delegated.values())
        )

    def _format_cycles(self, compilation: Compilation) -> str:
        return "\n".join(
            f"{layer.cycles:>12} {layer.kernels[0]} for {layer.origin.op} {layer.origin.module}"
            for layer in self._layers()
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


def _specs(compiled: driver.Compiled) -> dict[str, bytes]:
    return {blob.FAST_SCRATCH_SPEC: str(compiled.fast_scratch_bytes).encode()}
