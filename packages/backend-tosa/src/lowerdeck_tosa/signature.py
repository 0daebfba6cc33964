"""How a file's tensors relate to the model's inputs, outputs and state.

TOSA has no place for this, so it is kept in a header that other readers never see: a mark, the
length of a JSON text, the text, and the initial bytes of any state that does not start at zero.
"""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.backend import align
from lowerdeck.ir import Port, Quantization, TensorType, dtype_name, raw_bytes
from lowerdeck_tosa import schema

_START = 8
_MARK = b"LWD1"
_PREFIX = struct.Struct("<4sI")
_DTYPES = {dtype_name(dtype): dtype for dtype in schema.TYPES}


@dataclass(frozen=True)
class Signature:
    """The file takes the tensor `inputs`, then the `state`. It gives the tensor `outputs`, then
    the new value of each of its own inputs that `updates` lists.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    state: Sequence[tuple[str, torch.Tensor]] = ()
    """Names and initial values, as the file stores them."""
    updates: Sequence[int] = ()

    def to_header(self) -> bytes:
        contents = [bytes(raw_bytes(initial)) for _, initial in self.state]
        contents = [content if content.strip(b"\0") else b"" for content in contents]
        document = {
            "inputs": list(map(_port_to_json, self.inputs)),
            "outputs": list(map(_port_to_json, self.outputs)),
            "state": [
                _port_to_json(Port(name, TensorType.of(initial))) | {"bytes": len(content)}
                for (name, initial), content in zip(self.state, contents, strict=True)
            ],
            "updates": list(self.updates),
        }
        text = json.dumps(document, separators=(",", ":")).encode()
        header = b"".join([_PREFIX.pack(_MARK, len(text)), text, *contents])
        return header.ljust(align(len(header), 8), b"\0")

    @staticmethod
    def from_file(data: bytes) -> Signature | None:
        """None for a file that another program wrote."""
        if data[_START : _START + len(_MARK)] != _MARK:
            return None
        start = _START + _PREFIX.size
        position = start + _PREFIX.unpack_from(data, _START)[1]
        document, state = json.loads(data[start:position]), []
        for entry in document["state"]:
            content = bytearray(data[position : position + entry["bytes"]])
            position += entry["bytes"]
            dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
            initial = (
                torch.frombuffer(content, dtype=dtype).reshape(shape)
                if content
                else torch.zeros(shape, dtype=dtype)
            )
            state.append((entry["name"], initial))
        inputs, outputs = (list(map(_port, document[side])) for side in ("inputs", "outputs"))
        return Signature(inputs, outputs, state, document["updates"])


def _port_to_json(port: Port) -> dict[str, Any]:
    if port.type is None:
        return {"name": port.name, "literal": port.literal}
    quant = port.type.quant
    return {
        "name": port.name,
        "dtype": dtype_name(port.type.dtype),
        "shape": port.type.max_shape,
        "channels_last": port.channels_last,
    } | ({"scale": quant.scale, "zero_point": quant.zero_point} if quant else {})


def _port(entry: dict[str, Any]) -> Port:
    if "literal" in entry:
        return Port(entry["name"], literal=entry["literal"])
    type = TensorType(_DTYPES[entry["dtype"]], tuple(entry["shape"]))
    if "scale" in entry:
        type = type.quantized(Quantization(type.dtype, entry["scale"], entry["zero_point"]))
    return Port(entry["name"], type, entry["channels_last"])
