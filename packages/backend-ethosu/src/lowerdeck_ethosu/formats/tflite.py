"""The format `tflite`: a file for TensorFlow Lite Micro, in which each region is one `ethos-u`."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import Compilation, Region, align
from lowerdeck.ir import Graph, TensorType, Value
from lowerdeck.passes import Pass
from lowerdeck.tflite import (
    MICRO,
    Emitter,
    Model,
    Operator,
    Tensor,
    arena_bytes,
    emit_module,
    emit_node,
    to_artifact,
    write_model,
)
from lowerdeck_ethosu import cpu_cost
from lowerdeck_ethosu.formats import tflite_kernels
from lowerdeck_ethosu.formats.container import CACHE_LINE_BYTES, Footprint, SteppedContainer
from lowerdeck_ethosu.formats.tflite_arena import NpuCall, plan_offsets
from lowerdeck_ethosu.formats.tflite_runner import OPERATOR

_OPTIONS = bytes([1, 4, 1])
"""The operator's options: a FlexBuffer of the number 1, which is followed by its type and width."""
_NO_WEIGHTS = bytes(16)
"""The weights of a region that has none, since the driver wants a valid address for them."""


class TfliteContainer(SteppedContainer):
    cpu_rates = cpu_cost.TFLITE_MICRO

    def passes(self) -> Sequence[Pass[Compilation]]:
        return [self.partition_pass(), Pass("serialize", self._serialize, _setup_code)]

    def footprint(self, compilation: Compilation) -> Footprint:
        model = self._model(compilation)
        return Footprint(arena_bytes(model), len(write_model(model)))

    def _serialize(self, compilation: Compilation) -> None:
        artifact = to_artifact(self._model(compilation), arena_alignment=CACHE_LINE_BYTES)
        memory = replace(artifact.memory, scratch_bytes=self.fast_scratch_bytes)
        compilation.artifact = replace(artifact, memory=memory)

    def _model(self, compilation: Compilation) -> Model:
        calls: list[NpuCall] = []
        emit_graph = functools.partial(self._emit_graph, compilation, calls)
        model = emit_module(compilation.module, MICRO, emit_graph, self._details)
        plan_offsets(model, calls)
        return model

    def _emit_graph(
        self, compilation: Compilation, calls: list[NpuCall], out: Emitter, graph: Graph
    ) -> None:
        # These outputs go straight to the caller, and so need not be converted for the kernels.
        main = compilation.module.methods["forward"].graph
        returned = {y for y in main.outputs if len(y.users) == main.end.inputs.count(y) == 1}
        for step in self.steps[graph]:
            if isinstance(step, Region):
                calls.append(self._emit_region(out, step, returned))
            else:
                earlier = len(out.subgraph.operators)
                emit_node(out, step, tflite_kernels.CPU.kernels)
                compilation.kernels_of[step] = [x.name for x in out.subgraph.operators[earlier:]]

    def _emit_region(self, out: Emitter, region: Region, returned: set[Value]) -> NpuCall:
        stream = self.stream_of(region)
        scratch = fast_scratch = _working_memory("scratch", stream.scratch_bytes)
        if stream.fast_scratch_bytes:
            fast_scratch = _working_memory("scratch_fast", stream.fast_scratch_bytes)
        # The NPU overwrites its inputs. `plan_offsets` removes the copies that turn out needless.
        operands = [tflite_kernels.to_npu(out, x) for x in region.inputs]
        inputs = [out.copy(x, x.type) for x in operands]
        outputs = [
            Tensor(
                y.type if y in returned and y.dtype == torch.int64 else tflite_kernels.npu_type(y)
            )
            for y in region.outputs
        ]
        commands = _constant("ethos_u_command_stream", stream.commands)
        weights = _constant("read_only", stream.constants or _NO_WEIGHTS)
        operands = [commands, weights, scratch, fast_scratch, *inputs]
        operator = Operator(OPERATOR, operands, outputs, custom_options=_OPTIONS)
        out.append(operator)
        for y, tensor in zip(region.outputs, outputs, strict=True):
            out.bind(y, tensor if y in returned else tflite_kernels.from_npu(out, y, tensor))
        offsets = [each.offset for each in (*stream.inputs, *stream.outputs)]
        return NpuCall(operator, scratch, fast_scratch, offsets)


def _constant(name: str, data: bytes) -> Tensor:
    return Tensor(TensorType(torch.uint8, (len(data),)), name, data)


def _working_memory(name: str, size: int) -> Tensor:
    return Tensor(TensorType(torch.uint8, (align(size, CACHE_LINE_BYTES),)), name)


def _setup_code(compilation: Compilation) -> str:
    assert compilation.artifact
    return "\n".join(compilation.artifact.setup_code)
