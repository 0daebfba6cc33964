"""Decodes a `.tflite`, and describes it for `lowerdeck inspect`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lowerdeck.backend import Description, flatbuffer, verify_checksum
from lowerdeck.errors import FormatError
from lowerdeck.ir import Quantization, Symbol, TensorType, dims
from lowerdeck.tflite import schema
from lowerdeck.tflite.arena import arena_bytes
from lowerdeck.tflite.interface import Interface
from lowerdeck.tflite.model import Model, Operator, Subgraph, Tensor
from lowerdeck.tflite.runtimes import MICRO
from lowerdeck.tflite.writer import constant_bytes

FORMAT = "tflite"
"""The `format` in the description of a `.tflite`."""

_LARGEST_SIZE = 2**31 - 1
_PLAN_HEADER_WORDS = 3


def read_model(data: bytes | bytearray | memoryview) -> Model:
    """Decode a `.tflite`. The constants of the result are views of `data`.

    A file that Lowerdeck wrote is read whole, except for weights with a scale for each block. In
    other files, an operator that Lowerdeck does not emit is named after its code.
    """
    root = flatbuffer.read(schema.MODEL, data)
    buffers = [each["data"] for each in root["buffers"]]
    metadata = {each["name"]: bytes(buffers[each["buffer"]] or b"") for each in root["metadata"]}
    tensors = [[_tensor(x, buffers) for x in each["tensors"]] for each in root["subgraphs"]]
    if plan := metadata.pop(schema.OFFLINE_PLAN, None):
        offsets = np.frombuffer(plan, "<i4")[_PLAN_HEADER_WORDS:].tolist()
        for tensor, offset in zip((x for each in tensors for x in each), offsets, strict=False):
            tensor.offset = offset if offset >= 0 else None
    # Callers know inputs and outputs by the names in a signature, which other tools choose freely.
    for signature in root["signatures"]:
        for port in (*signature["inputs"], *signature["outputs"]):
            tensors[signature["subgraph"]][port["tensor"]].name = port["name"]
    subgraphs = [
        _subgraph(fields, own, root["codes"])
        for fields, own in zip(root["subgraphs"], tensors, strict=True)
    ]
    signatures = {each["name"]: each["subgraph"] for each in root["signatures"]}
    return Model(subgraphs, signatures, metadata)


def _tensor(fields: dict[str, Any], buffers: list[memoryview | None]) -> Tensor:
    shape = fields["shape"]
    for axis, size in enumerate(fields["shape_signature"]):
        if size < 0:
            # Lowerdeck stores a dynamic size's upper bound, and other tools store 1.
            most = shape[axis] if shape[axis] > 1 else _LARGEST_SIZE
            shape[axis] = dims.of(Symbol(f"{fields['name']}_{axis}", 0, most))
    is_handle = fields["type"] == schema.RESOURCE_TYPE
    # A type that torch lacks, such as int4, is shown as bytes.
    dtype = torch.int32 if is_handle else schema.DTYPES.get(fields["type"], torch.uint8)
    type = TensorType(dtype, tuple(shape), _quantization(fields["quantization"], dtype))
    return Tensor(type, fields["name"], buffers[fields["buffer"]] or None, is_handle=is_handle)


def _quantization(fields: dict[str, Any] | None, dtype: torch.dtype) -> Quantization | None:
    if not fields or not fields["scales"] or dtype.is_floating_point:
        return None
    quant = Quantization(dtype, fields["scales"][0], next(iter(fields["zero_points"]), 0))
    if len(fields["scales"]) == 1:
        return quant
    return quant.with_scales(torch.tensor(fields["scales"]), fields["axis"])


def _subgraph(
    fields: dict[str, Any], tensors: list[Tensor], codes: list[dict[str, Any]]
) -> Subgraph:
    inputs, outputs = ([tensors[index] for index in fields[side]] for side in ("inputs", "outputs"))
    operators = [_operator(each, tensors, codes[each["code"]]) for each in fields["operators"]]
    return Subgraph(fields["name"], inputs, outputs, operators)


def _operator(fields: dict[str, Any], tensors: list[Tensor], entry: dict[str, Any]) -> Operator:
    inputs = [tensors[index] if index >= 0 else None for index in fields["inputs"]]
    outputs = [tensors[index] for index in fields["outputs"]]
    code = max(entry["code"], entry["byte_code"])
    if code == schema.CUSTOM_CODE:
        custom_options = bytes(fields["custom_options"] or b"")
        return Operator(entry["custom_name"], inputs, outputs, custom_options=custom_options)
    _, options = fields["options"] or (None, None)
    name = schema.BUILTIN_NAMES.get(code, f"builtin operator {code}")
    return Operator(name, inputs, outputs, options or {})


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Turn any sign of damage into a `FormatError` that names the file."""
    try:
        try:
            yield
        except (LookupError, TypeError, ValueError) as error:
            raise FormatError("its tables are corrupt") from error
    except FormatError as error:
        raise FormatError(
            f"{path} is not a usable .tflite: {error}. Copy or compile it again."
        ) from error


def load(path: Path) -> tuple[Model, Interface] | None:
    """Check and decode a saved `.tflite`, or return None if the file has another format."""
    with path.open("rb") as file:
        if file.read(8)[4:] != schema.IDENTIFIER:
            return None
    with _reading(path):
        verify_checksum(path, schema.CHECKSUM_OFFSET)
        model = read_model(path.read_bytes())
        return model, Interface.of(model)


def describe(path: Path) -> Description | None:
    """Return the description of a `.tflite`, or None if the file has another format.

    Its details `operators` and `custom_operators` count the calls of each operator by name.
    """
    if not (loaded := load(path)):
        return None
    model, interface = loaded
    details: dict[str, Any] = {"runtime": interface.runtime or "any", **interface.details}
    details |= {"file_bytes": path.stat().st_size, "constant_bytes": constant_bytes(model)}
    if interface.runtime == MICRO.name:
        with _reading(path):
            details["arena_bytes"] = arena_bytes(model)
    details["operators"] = model.builtin_calls()
    further = {
        "custom_operators": model.custom_calls(),
        "state": model.variables(),
        "checks": list(interface.checks),
    }
    details |= {name: found for name, found in further.items() if found}
    methods = {name: (each.inputs, each.outputs) for name, each in interface.methods.items()}
    inputs, outputs = methods.get("forward") or next(iter(methods.values()))
    return Description(FORMAT, inputs, outputs, details, methods, takes_stored_integers=True)
