"""The format `pte`: a file for ExecuTorch, in which each region is a call of Arm's delegate."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lowerdeck.backend import Compilation, Region
from lowerdeck.passes import Pass, Pipeline
from lowerdeck.pte import Delegate, PteBuild
from lowerdeck_ethosu import blob, cpu_cost, emitter
from lowerdeck_ethosu.formats.container import MOST_PORTS, Container, Footprint
from lowerdeck_ethosu.vela.driver import Compiled

_SCRATCH_ALIGNMENT = 16
"""The delegate aligns the scratch in the temporary allocator's pool, which can waste as much."""


class PteContainer(Container):
    cpu_rates = cpu_cost.EXECUTORCH

    def __init__(self) -> None:
        super().__init__()
        self._build = PteBuild(
            Delegate(
                blob.DELEGATE_ID,
                lambda region, *_: blob.write(self.stream_of(region).as_blob()),
                MOST_PORTS,
                compile_specs=self._compile_specs,
                input_type=emitter.delegate_io_type,
                copies_inputs=True,
            )
        )

    @property
    def regions(self) -> list[Region]:
        return self._build.regions

    def passes(self) -> Sequence[Pass[Compilation]]:
        return [*self._build.passes(), Pass("count-memory", self._count_npu_memory)]

    def fill(self, streams: Sequence[Compiled], details: Mapping[str, Any]) -> None:
        super().fill(streams, details)
        self._build.details = dict(details)

    def footprint(self, compilation: Compilation) -> Footprint:
        trial = replace(compilation, kernels_of={})
        Pipeline(self._build.passes()).after("partition").run(trial)
        assert trial.artifact
        scratch = self.scratch_bytes and self.scratch_bytes + _SCRATCH_ALIGNMENT
        return Footprint(trial.artifact.memory.arena_bytes + scratch, trial.artifact.size)

    def _compile_specs(self, region: Region) -> dict[str, bytes]:
        return {blob.FAST_SCRATCH_SPEC: str(self.stream_of(region).fast_scratch_bytes).encode()}

    def _count_npu_memory(self, compilation: Compilation) -> None:
        artifact = compilation.artifact
        assert artifact
        weights = sum(len(each.constants) for each in self.streams)
        memory = replace(
            artifact.memory,
            scratch_bytes=self.scratch_bytes + self.fast_scratch_bytes,
            constant_bytes=artifact.memory.constant_bytes + weights,
        )
        compilation.artifact = replace(artifact, memory=memory)
