"""Reads a `.pte`, ours or ExecuTorch's."""

from collections import Counter
from pathlib import Path
from typing import Any

from lowerdeck.backend import Description, check_seal, flatbuffer
from lowerdeck.errors import FormatError
from lowerdeck.ir import Port, Symbol, TensorType, dims
from lowerdeck.pte import schema

FORMAT = "pte"
_DTYPES = {code: dtype for dtype, code in schema.SCALAR_TYPES.items()}


def read_program(path: Path) -> dict[str, Any]:
    """The file's flatbuffer, in the terms of `schema.PROGRAM`. The segments are not loaded."""
    check_seal(path, schema.SEAL_OFFSET)
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(schema.HEADER_OFFSET + schema.HEADER.size)
        if start[4:8] != schema.IDENTIFIER:
            raise FormatError("it does not begin as one")
        padded = start.ljust(schema.HEADER_OFFSET + schema.HEADER.size, b"\0")
        magic, _, head_size, segments_start, _ = schema.HEADER.unpack_from(
            padded, schema.HEADER_OFFSET
        )
        if magic != schema.HEADER_MAGIC:
            head_size, segments_start = size, 0
        file.seek(0)
        program = flatbuffer.read(schema.PROGRAM, file.read(min(head_size, size)))
    needed = max(
        (segments_start + s["offset"] + s["size"] for s in program["segments"] if s["size"]),
        default=head_size,
    )
    if needed > size:
        raise FormatError(f"it is truncated, with {size} of {needed} bytes")
    return program


def describe(path: Path) -> Description | None:
    with path.open("rb") as file:
        if file.read(8)[4:] != schema.IDENTIFIER:
            return None
    try:
        try:
            return _describe(read_program(path), path.stat().st_size)
        except (IndexError, KeyError, TypeError, StopIteration) as error:
            raise FormatError("its tables refer to entries that it lacks") from error
    except FormatError as error:
        raise FormatError(
            f"{path} is not a readable .pte file: {error}. Compile or copy it again."
        ) from None


def _describe(program: dict[str, Any], size: int) -> Description:
    methods = {method["name"]: method for method in program["methods"]}
    method = methods.get("forward") or next(iter(methods.values()))
    kernels = [
        f"{each['name']}.{each['overload']}".removesuffix(".") for each in method["operators"]
    ]
    calls = [
        instruction["call"] for chain in method["chains"] for instruction in chain["instructions"]
    ]
    details = {
        "file_bytes": size,
        "methods": list(methods),
        "arena_bytes": sum(method["arena_sizes"]),
        "delegate_calls": dict(
            Counter(
                method["delegates"][call["index"]]["id"]
                for kind, call in calls
                if kind == "delegate"
            )
        ),
        "kernel_calls": dict(
            Counter(kernels[call["index"]] for kind, call in calls if kind == "kernel")
        ),
    }
    inputs, outputs = (
        [
            _port(f"{side}_{position}", *method["values"][index]["value"])
            for position, index in enumerate(method[f"{side}s"])
        ]
        for side in ("input", "output")
    )
    return Description(FORMAT, inputs, outputs, details)


def _port(name: str, kind: str, fields: dict[str, Any]) -> Port:
    if kind != "tensor":
        return Port(name, literal=fields.get("value"))
    shape = fields["sizes"]
    if fields["dynamism"] != schema.STATIC:
        # The file gives each axis's bound, but not which of them vary.
        shape = [dims.of(Symbol(f"{name}_{axis}", 0, size)) for axis, size in enumerate(shape)]
    type = TensorType(_DTYPES[fields["scalar_type"]], tuple(shape))
    return Port(name, type, fields["dim_order"] == schema.CHANNELS_LAST)
