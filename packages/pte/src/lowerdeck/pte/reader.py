"""Reads a `.pte` that Lowerdeck or ExecuTorch wrote."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from lowerdeck.backend import Description, flatbuffer, verify_checksum
from lowerdeck.errors import FormatError
from lowerdeck.ir import Port, Quantization, Symbol, TensorType, dims
from lowerdeck.pte import metadata, schema

FORMAT = "pte"
_LARGEST_ELEMENT_BYTES = 16
_SPARE_ARENA_BYTES = 1 << 26
"""An arena's allowance for alignment, and for the tensors of other methods that share it."""


def read_program(path: Path) -> dict[str, Any]:
    """Return a `.pte` file's flatbuffer as nested dicts and lists, without its segments."""
    return _read_head(path)[0]


def _read_head(path: Path) -> tuple[dict[str, Any], int]:
    """Return the checked flatbuffer, and the position where the segments start."""
    verify_checksum(path, schema.CHECKSUM_OFFSET)
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(schema.HEADER_OFFSET + schema.HEADER.size)
        if start[4:8] != schema.IDENTIFIER:
            raise FormatError("it lacks that format's identifier")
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
    for method in program["methods"]:
        _check_arenas(method)
    return program, segments_start


def _check_arenas(method: dict[str, Any]) -> None:
    """Refuse an arena far larger than its tensors, since loading would allocate all of it."""
    tensors = [each["value"][1] for each in method["values"] if each["value"][0] == "tensor"]
    if any(size < 0 for tensor in tensors for size in tensor["sizes"]):
        raise FormatError("a tensor has a negative size")
    planned = (math.prod(tensor["sizes"]) for tensor in tensors if tensor["allocation"])
    most = sum(planned) * _LARGEST_ELEMENT_BYTES + _SPARE_ARENA_BYTES
    if not all(0 <= size <= most for size in method["arena_sizes"]):
        raise FormatError("it asks for far more memory than its tensors need")


class LoadedFile:
    """A whole `.pte` in memory.

    A view of a constant or an initial value extends to the end of its segment.
    """

    def __init__(self, path: Path) -> None:
        self.program, start = _read_head(path)
        data = memoryview(bytearray(path.read_bytes()))[start:]
        self._segments = [data[s["offset"] :][: s["size"]] for s in self.program["segments"]]
        self.named_data = {
            each["key"]: self._segments[each["segment"]] for each in self.program["named_data"]
        }

    def constant(self, index: int) -> memoryview:
        if inline := self.program["inline_constants"]:
            return memoryview(bytearray(inline[index]["data"]))
        return self._part(self.program["constants"], index)

    def initial_state(self, index: int, group: int) -> memoryview:
        return self._part(self.program["initial_states"][group], index)

    def payload(self, reference: dict[str, int]) -> memoryview:
        if reference["location"] == schema.IN_SEGMENT:
            return self._segments[reference["index"]]
        return memoryview(self.program["inline_payloads"][reference["index"]]["data"])

    def _part(self, parts: dict[str, Any], index: int) -> memoryview:
        segment: memoryview = self._segments[parts["segment"]]
        return segment[parts["offsets"][index] :]


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any exception that a damaged file causes into a `FormatError` that names the file."""
    try:
        try:
            yield
        except (
            IndexError,
            KeyError,
            TypeError,
            ValueError,
            AttributeError,
            StopIteration,
        ) as error:
            raise FormatError("its tables refer to entries that do not exist") from error
    except FormatError as error:
        raise FormatError(
            f"{path} is not a readable .pte file: {error}. Compile or copy it again."
        ) from None


def main_method(program: dict[str, Any]) -> dict[str, Any]:
    """Return the method `forward`, or the first method if none has that name."""
    methods: dict[str, dict[str, Any]] = {each["name"]: each for each in program["methods"]}
    return methods.get("forward") or next(iter(methods.values()))


def kernel_names(method: dict[str, Any]) -> list[str]:
    return [f"{each['name']}.{each['overload']}".removesuffix(".") for each in method["operators"]]


def describe(path: Path) -> Description | None:
    """Return the description of a `.pte`, or None if the file has another format."""
    with path.open("rb") as file:
        identifier = file.read(8)[4:]
    if identifier == schema.WEIGHTS_IDENTIFIER:
        raise FormatError(
            f"{path} holds only the weights of an ExecuTorch program. Name the .pte beside it."
        )
    if identifier != schema.IDENTIFIER:
        return None
    with reading(path):
        program, segments_start = _read_head(path)
        recorded = _read_metadata(path, program, segments_start)
        return _describe(program, recorded, path.stat().st_size)


def _read_metadata(path: Path, program: dict[str, Any], segments_start: int) -> metadata.Metadata:
    for entry in program["named_data"]:
        if entry["key"] == metadata.KEY:
            segment = program["segments"][entry["segment"]]
            with path.open("rb") as file:
                file.seek(segments_start + segment["offset"])
                # A segment is padded with zeros.
                return metadata.Metadata.decode(file.read(segment["size"]).rstrip(b"\0"))
    return metadata.Metadata()


def _describe(program: dict[str, Any], recorded: metadata.Metadata, size: int) -> Description:
    delegate_calls, kernel_calls, ports = Counter[str](), Counter[str](), {}
    checks: list[str] = []
    for method in program["methods"]:
        kernels, chains = kernel_names(method), method["chains"]
        for kind, call in (each["call"] for chain in chains for each in chain["instructions"]):
            if kind == "delegate":
                delegate_calls[method["delegates"][call["index"]]["id"]] += 1
            elif kind == "kernel" and (message := _failure_message(method, call)):
                checks.append(message)
            elif kind == "kernel":
                kernel_calls[kernels[call["index"]]] += 1
        scales = recorded.scales.get(method["name"], {})
        inputs = _ports(method, "input", scales)
        if names := recorded.input_names.get(method["name"]):
            inputs = [replace(port, name=name) for port, name in zip(inputs, names, strict=True)]
        ports[method["name"]] = inputs, _ports(method, "output", scales)
    values = (each["value"][1] for method in program["methods"] for each in method["values"])
    details = {
        **recorded.details,
        "file_bytes": size,
        "minimum_runtime": recorded.minimum_runtime or "not recorded",
        "methods": list(ports),
        "separate_weights": any(
            each["key"] == schema.SEPARATE_WEIGHTS_KEY for each in program["named_data"]
        )
        or any((fields.get("extra") or {}).get("is_external") for fields in values),
        "arena_bytes": max(sum(method["arena_sizes"]) for method in program["methods"]),
        "delegate_calls": dict(delegate_calls),
        "kernel_calls": dict(kernel_calls),
    }
    if checks:
        details |= {"checks": checks, "kernel_for_checks": schema.FAILING_KERNEL}
    companions = [schema.WEIGHTS_SUFFIX] if details["separate_weights"] else []
    inputs, outputs = ports[main_method(program)["name"]]
    return Description(
        FORMAT, inputs, outputs, details, ports, companions, takes_stored_integers=True
    )


def _failure_message(method: dict[str, Any], call: dict[str, Any]) -> str | None:
    """Return the check's message if a kernel call reports a failed check, and else None."""
    for index in call["args"]:
        kind, fields = method["values"][index]["value"]
        if kind == "str" and (text := fields["value"] or "").startswith(schema.FAILURE_PREFIX):
            return text.removeprefix(schema.FAILURE_PREFIX)
    return None


def _ports(method: dict[str, Any], side: str, scales: Mapping[str, Sequence[float]]) -> list[Port]:
    ports = []
    for position, index in enumerate(method[f"{side}s"]):
        port = _port(f"{side}_{position}", *method["values"][index]["value"])
        if port.type and port.name in scales:
            scale, zero_point = scales[port.name]
            quant = Quantization(port.type.dtype, scale, int(zero_point))
            port = replace(port, type=port.type.quantized(quant))
        ports.append(port)
    return ports


def _port(name: str, kind: str, fields: dict[str, Any]) -> Port:
    if kind != "tensor":
        return Port(name, literal=fields.get("value"))
    shape = fields["sizes"]
    if fields["dynamism"] != schema.STATIC:
        # The file gives each axis's bound, but not which of them vary.
        shape = [dims.of(Symbol(f"{name}_{axis}", 0, size)) for axis, size in enumerate(shape)]
    type = TensorType(schema.DTYPES[fields["scalar_type"]], tuple(shape))
    return Port(name, type, fields["dim_order"] == schema.CHANNELS_LAST)
