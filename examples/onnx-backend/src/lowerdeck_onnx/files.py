"""Writes, describes and runs `.onnx` files."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from lowerdeck import LowerdeckError, backend
from lowerdeck.ir import Value
from lowerdeck.passes import Pass


class Writer:
    """Builds the ONNX graph. Each lowering is given one to write to."""

    def __init__(self) -> None:
        self.graph = onnx.GraphProto(name="main")
        self.names: dict[Value, str] = {}

    def name(self, x: Value | str | Sequence[int]) -> str:
        """Return an operand's name in the graph. A constant is stored when it is first named."""
        if isinstance(x, str):
            return x
        value = x if isinstance(x, Value) else Value.constant(torch.tensor(x, dtype=torch.int64))
        if value not in self.names:
            self.names[value] = name = f"value_{len(self.names)}"
            if value.data is not None:
                self.graph.initializer.append(numpy_helper.from_array(value.data.numpy(), name))
        return self.names[value]

    def node(self, kind: str, *operands: Any, into: Value | None = None, **attributes: Any) -> str:
        """Add a node that computes `into`, or else a temporary, and return its result's name."""
        result = self.name(into) if into else f"step_{len(self.graph.node)}"
        inputs = list(map(self.name, operands))
        self.graph.node.append(helper.make_node(kind, inputs, [result], **attributes))
        return result


def _value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=value.dtype).numpy().dtype)
    return helper.make_tensor_value_info(name, dtype, value.type.max_shape)


def _serialize(compilation: backend.Compilation) -> None:
    method, out = compilation.module.methods["forward"], Writer()
    graph = method.graph
    for node in graph:
        compilation.lowerings.emit(out, node)
    out.graph.input.extend(_value_info(out.name(x), x) for x in (*graph.inputs, *graph.states))
    out.graph.output.extend(_value_info(out.node("Identity", y), y) for y in graph.end.inputs)
    model = helper.make_model(out.graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])
    helper.set_model_props(model, {"signature": backend.Signature.of(method).to_bytes().hex()})
    # ONNX Runtime plans its own arena.
    memory = backend.Memory(0, 0, sum(value.type.max_bytes for value in graph.constants()))
    compilation.artifact = backend.Artifact([model.SerializeToString()], memory, delegate_calls=1)


def _signature(path: Path) -> backend.Signature | None:
    try:
        fields = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
        return backend.Signature.from_bytes(bytes.fromhex(fields.get("signature", "")))
    except (DecodeError, ValueError) as error:
        raise LowerdeckError(f"{path} is damaged ({error}). Compile it again.") from error


def _describe(path: Path) -> backend.Description | None:
    if path.suffix != ".onnx" or not (signature := _signature(path)):
        return None
    return backend.Description("onnx", signature.inputs, signature.outputs, {})


def _open(path: Path) -> backend.Session:
    # ONNX Runtime would otherwise report its use over the network.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    runtime, signature = onnxruntime.InferenceSession(path), _signature(path)
    assert signature

    def run(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        feed = {arg.name: x.numpy() for arg, x in zip(runtime.get_inputs(), inputs, strict=True)}
        return list(map(torch.from_numpy, runtime.run(None, feed)))

    return backend.FunctionSession(signature, run)


SERIALIZER = backend.Serializer("onnx", ".onnx", lambda: [Pass("serialize", _serialize)], _describe)
RUNNER = backend.Runner("onnxruntime", _open, lambda found: found.format == "onnx")
