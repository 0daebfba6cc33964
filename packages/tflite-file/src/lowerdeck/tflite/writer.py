"""Encodes a `Model` as the bytes of a `.tflite`."""

from typing import Any

import numpy as np

from lowerdeck.backend import CHECKSUM_BYTES, flatbuffer, seal
from lowerdeck.ir import Quantization
from lowerdeck.tflite import schema
from lowerdeck.tflite.model import Model, Operator, Subgraph, Tensor
from lowerdeck.tflite.versions import version_of

_ABSENT = -1
"""The index of an operand that is left out, a size that varies, or an offset that is not fixed."""
_SAMPLE_BYTES = 64
# The builder fills the file from its end, so this text comes last. Vector kernels may therefore
# read a little past the last weights.
_DESCRIPTION = "Compiled from PyTorch by Lowerdeck."


def write_model(model: Model) -> bytearray:
    """Return the bytes of a `.tflite`, with a checksum. Equal constants are stored once.

    If any tensor has an `offset`, the offsets go into the metadata `OfflineMemoryAllocation`.
    """
    writer = _Writer()
    indices = [{x: index for index, x in enumerate(each.tensors())} for each in model.subgraphs]
    subgraphs = list(map(writer.subgraph, model.subgraphs, indices))
    metadata = model.metadata | _offline_plan([x for tensors in indices for x in tensors])
    root = {
        "description": _DESCRIPTION,
        "version": schema.VERSION,
        "metadata": [{"name": name, "buffer": writer.buffer(x)} for name, x in metadata.items()],
        "buffers": writer.buffers,
        "subgraphs": subgraphs,
        "codes": writer.codes,
        "signatures": [
            _signature(name, position, model.subgraphs[position], indices[position])
            for name, position in model.signatures.items()
        ],
    }
    data = flatbuffer.write(schema.MODEL, root, schema.IDENTIFIER, CHECKSUM_BYTES)
    seal(data, schema.CHECKSUM_OFFSET)
    return data


def constant_bytes(model: Model) -> int:
    """Return the size of a model's constants, in which equal ones count once."""
    writer = _Writer()
    for subgraph in model.subgraphs:
        for tensor in subgraph.tensors():
            writer.buffer(tensor.data or b"")
    return sum(len(buffer.get("data", b"")) for buffer in writer.buffers)


def _offline_plan(tensors: list[Tensor]) -> dict[str, bytes]:
    if all(x.offset is None for x in tensors):
        return {}
    version, subgraph = 0, 0
    offsets = (_ABSENT if x.offset is None else x.offset for x in tensors)
    return {
        schema.OFFLINE_PLAN: np.array([version, subgraph, len(tensors), *offsets], "<i4").tobytes()
    }


def _signature(
    name: str, position: int, subgraph: Subgraph, indices: dict[Tensor, int]
) -> dict[str, Any]:
    inputs, outputs = (
        [{"name": x.name, "tensor": indices[x]} for x in side]
        for side in (subgraph.inputs, subgraph.outputs)
    )
    return {"name": name, "subgraph": position, "inputs": inputs, "outputs": outputs}


class _Writer:
    """Collects the buffers and the operator codes, which all subgraphs share."""

    def __init__(self) -> None:
        # By convention the first buffer is empty, and belongs to every tensor without data.
        self.buffers: list[dict[str, Any]] = [{}]
        self.codes: list[dict[str, Any]] = []
        self._similar_buffers: dict[object, list[int]] = {}
        self._code_indices: dict[str, int] = {}

    def buffer(self, data: bytes | memoryview) -> int:
        """Return the index of the buffer that holds these bytes."""
        if not len(data):
            return 0
        # A sample tells nearly all weights apart, and spares reading them twice.
        sample = bytes(data[:: max(1, len(data) // _SAMPLE_BYTES) | 1])
        candidates = self._similar_buffers.setdefault((len(data), sample), [])
        for index in candidates:
            known = np.frombuffer(self.buffers[index]["data"], np.uint8)
            if np.array_equal(known, np.frombuffer(data, np.uint8)):
                return index
        candidates.append(len(self.buffers))
        self.buffers.append({"data": data})
        return candidates[-1]

    def subgraph(self, subgraph: Subgraph, indices: dict[Tensor, int]) -> dict[str, Any]:
        return {
            "name": subgraph.name,
            "tensors": [self._tensor(x, indices) for x in indices],
            "inputs": [indices[x] for x in subgraph.inputs],
            "outputs": [indices[x] for x in subgraph.outputs],
            "operators": [self._operator(each, indices) for each in subgraph.operators],
        }

    def _tensor(self, tensor: Tensor, indices: dict[Tensor, int]) -> dict[str, Any]:
        type, quant = tensor.type, tensor.type.quant
        fields: dict[str, Any] = {
            "shape": type.max_shape,
            "type": schema.RESOURCE_TYPE if tensor.is_handle else schema.TYPES[type.dtype],
            "name": tensor.name,
        }
        if tensor.data is not None:
            fields["buffer"] = self.buffer(tensor.data)
        if not type.shape:
            fields["has_rank"] = True
        if not type.is_static:
            fields["shape_signature"] = [n if isinstance(n, int) else _ABSENT for n in type.shape]
        if quant and tensor.block_scales:
            scales = indices[tensor.block_scales]
            blocks = {"scales": scales, "zero_points": _ABSENT, "block_size": quant.block}
            fields |= {"type": schema.INT4_TYPE, "quantization": {"details": ("blocks", blocks)}}
        elif quant and not quant.dtype.is_floating_point:
            fields["quantization"] = _quantization(quant)
        return fields

    def _operator(self, operator: Operator, indices: dict[Tensor, int]) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "code": self._code(operator),
            "inputs": [indices[x] if x else _ABSENT for x in operator.inputs],
            "outputs": [indices[x] for x in operator.outputs],
        }
        if operator.custom_options is not None:
            fields["custom_options"] = operator.custom_options
        elif table := schema.BUILTINS[operator.name].options:
            fields["options"] = table, operator.options
        return fields

    def _code(self, operator: Operator) -> int:
        """Return the index of an operator's code, whose version is the latest that a call needs."""
        if operator.name not in self._code_indices:
            is_custom = operator.custom_options is not None
            code = schema.CUSTOM_CODE if is_custom else schema.BUILTINS[operator.name].code
            entry = {"code": code, "byte_code": min(code, schema.LARGEST_BYTE_CODE), "version": 1}
            self._code_indices[operator.name] = len(self.codes)
            self.codes.append(entry | ({"custom_name": operator.name} if is_custom else {}))
        index = self._code_indices[operator.name]
        self.codes[index]["version"] = max(self.codes[index]["version"], version_of(operator))
        return index


def _quantization(quant: Quantization) -> dict[str, Any]:
    if quant.axis is None:
        return {"scales": [quant.scale], "zero_points": [quant.zero_point]}
    scales = quant.scales.numpy()
    return {"scales": scales, "zero_points": [quant.zero_point] * len(scales), "axis": quant.axis}
