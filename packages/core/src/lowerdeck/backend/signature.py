"""Maps a model's inputs, outputs and state to those of a file that is a pure function."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.errors import FormatError
from lowerdeck.ir import Method, Port, Quantization, TensorType, dtype_name, raw_bytes

Function = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]

_MAGIC = b"LWD1"
_PREFIX = struct.Struct("<4sI")
_DTYPES = {dtype_name(each): each for each in vars(torch).values() if isinstance(each, torch.dtype)}


@dataclass(frozen=True)
class Signature:
    """The operands and results of a model that is stored as a pure function with static shapes.

    The function takes the `inputs` that are tensors, and then the `state`. It returns the `outputs`
    that are tensors, and then the new value of each operand that `updates` lists. In terms of the
    graph, the operands are `[*graph.inputs, *graph.states]` and the results `graph.end.inputs`.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    state: Sequence[tuple[str, torch.Tensor]] = ()
    """The name and initial value of each state tensor, in the type that the file stores."""
    updates: Sequence[int] = ()
    """The positions of the operands that the model writes."""

    @staticmethod
    def of(method: Method) -> Signature:
        """Return the signature of a method."""
        graph = method.graph
        operands = [*graph.inputs, *graph.states]
        state = [
            (held.name, value.quant.quantize(held.initial) if value.quant else held.initial)
            for value, held in graph.states.items()
        ]
        return Signature(
            method.inputs, method.outputs, state, [*map(operands.index, graph.updates)]
        )

    def to_bytes(self) -> bytes:
        """Encode a magic string, a JSON text with its length, and any state that is not zero."""
        contents = [bytes(raw_bytes(initial)) for _, initial in self.state]
        contents = [content if content.strip(b"\0") else b"" for content in contents]
        document = {
            "inputs": list(map(port_to_json, self.inputs)),
            "outputs": list(map(port_to_json, self.outputs)),
            "state": [
                port_to_json(Port(name, TensorType.of(initial))) | {"bytes": len(content)}
                for (name, initial), content in zip(self.state, contents, strict=True)
            ],
            "updates": list(self.updates),
        }
        text = json.dumps(document, separators=(",", ":")).encode()
        return b"".join([_PREFIX.pack(_MAGIC, len(text)), text, *contents])

    @staticmethod
    def from_bytes(data: bytes | memoryview) -> Signature | None:
        """Decode the signature at the start of `data`, or return None if there is none."""
        if data[: len(_MAGIC)] != _MAGIC:
            return None
        try:
            return _parse(data)
        except (LookupError, TypeError, ValueError, RuntimeError, struct.error) as error:
            raise FormatError("its list of inputs and outputs is corrupt") from error


class FunctionSession:
    """A `Session` for a file that is a pure function, as its `Signature` describes it.

    The session keeps the state between calls, and converts layouts and types.
    """

    def __init__(
        self, signature: Signature, function: Function, is_alive: Callable[[], bool] = lambda: True
    ) -> None:
        self._signature, self._function, self._is_alive = signature, function, is_alive
        self._state = [initial for _, initial in signature.state]

    @property
    def is_alive(self) -> bool:
        return self._is_alive()

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        signature = self._signature
        given = [(p, x.detach()) for p, x in zip(signature.inputs, inputs, strict=True) if p.type]
        operands = [x.permute(0, 2, 3, 1) if port.channels_last else x for port, x in given]
        # The function may return its operands, which are about to be written.
        results = iter([y.clone() for y in self._function([*operands, *self._state])])
        outputs = [
            _as_port(port, next(results)) if port.type else port.literal
            for port in signature.outputs
        ]
        for index, result in zip(signature.updates, results, strict=True):
            if index < len(given):
                port, x = given[index]
                x.copy_(_as_port(port, result))
            else:
                old = self._state[index - len(given)]
                self._state[index - len(given)] = result.reshape(old.shape).to(old.dtype)
        return outputs


def _as_port(port: Port, stored: torch.Tensor) -> torch.Tensor:
    """Convert a result of the function to the type, shape and layout that the model returns."""
    assert port.type
    x = stored.to(port.type.dtype)
    return x.permute(0, 3, 1, 2) if port.channels_last else x.reshape(port.type.max_shape)


def _parse(data: bytes | memoryview) -> Signature:
    position = _PREFIX.size + _PREFIX.unpack_from(data)[1]
    document, state = json.loads(bytes(data[_PREFIX.size : position])), []
    for entry in document["state"]:
        content = bytearray(data[position : position + entry["bytes"]])
        position += entry["bytes"]
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        initial = (
            torch.frombuffer(content, dtype=dtype).reshape(shape)
            if content
            else torch.zeros((), dtype=dtype).expand(shape)
        )
        state.append((entry["name"], initial))
    inputs, outputs = (list(map(port_from_json, document[side])) for side in ("inputs", "outputs"))
    return Signature(inputs, outputs, state, document["updates"])


def port_to_json(port: Port) -> dict[str, Any]:
    """Return a port with a static shape as a dict that JSON can hold."""
    if port.type is None:
        return {"name": port.name, "literal": port.literal}
    quant = port.type.quant
    return {
        "name": port.name,
        "dtype": dtype_name(port.type.dtype),
        "shape": port.type.max_shape,
        "channels_last": port.channels_last,
    } | ({"scale": quant.scale, "zero_point": quant.zero_point} if quant else {})


def port_from_json(entry: dict[str, Any]) -> Port:
    """Return the port that `port_to_json` encoded."""
    if "literal" in entry:
        return Port(entry["name"], literal=entry["literal"])
    type = TensorType(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
    if "scale" in entry:
        type = type.quantized(Quantization(type.dtype, entry["scale"], entry["zero_point"]))
    return Port(entry["name"], type, entry["channels_last"])


def stored_inputs(method: Method, arguments: Sequence[Any]) -> list[torch.Tensor]:
    """Convert a method's flat arguments to its graph's inputs: quantized, and in memory order."""
    given = zip(method.inputs, arguments, strict=True)
    tensors = (x.movedim(1, -1) if port.channels_last else x for port, x in given if port.type)
    return [
        value.quant.quantize(x.detach()) if value.quant else x.detach().to(value.dtype)
        for value, x in zip(method.graph.inputs, tensors, strict=True)
    ]
