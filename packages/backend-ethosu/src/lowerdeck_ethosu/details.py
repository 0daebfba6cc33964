"""The facts that a saved file records for `lowerdeck inspect`, whatever its format."""

from collections.abc import Sequence
from typing import Any

from lowerdeck.backend import Compilation
from lowerdeck.ir import Method, Quantization, Value, ops
from lowerdeck_ethosu.system import System
from lowerdeck_ethosu.vela.driver import Compiled


def details_of(
    compilation: Compilation, system: System, streams: Sequence[Compiled]
) -> dict[str, Any]:
    """Return what the firmware must match, and how the model's floats are stored."""
    return {
        "npu": system.npu.name,
        "system_config": system.config,
        "memory_mode": system.memory_mode,
        "driver_regions": system.driver_regions,
        "npu_scratch_bytes": max((each.scratch_bytes for each in streams), default=0),
        "npu_fast_scratch_bytes": max((each.fast_scratch_bytes for each in streams), default=0),
        "scales": _scales(compilation.module.methods["forward"]),
    }


def _scales(method: Method) -> dict[str, str]:
    """Return the quantization of each input, output and state, also where the file converts it."""
    graph = method.graph
    names = [port.name for port in (*method.inputs, *method.outputs) if port.type]
    names += [state.name for state in graph.states.values()]
    values = (*graph.inputs, *graph.outputs, *graph.states)
    found = zip(names, map(_quantization_near, values), strict=True)
    return {name: str(quant) for name, quant in found if quant}


def _quantization_near(value: Value) -> Quantization | None:
    """Return a value's quantization, or that of the integers to or from which it is converted."""
    if source := value.made_by(ops.dequantize):
        return source.inputs[0].quant
    for user in value.users if value.dtype.is_floating_point else ():
        # A format may have rewritten `quantize`, which then ends in a `reinterpret`.
        for node in (user, *(each for y in user.outputs for each in y.users)):
            if node.op in (ops.quantize, ops.reinterpret) and node.output.quant:
                return node.output.quant
    return value.quant
