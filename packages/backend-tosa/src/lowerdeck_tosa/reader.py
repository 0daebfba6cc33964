"""Reads a `.tosa` file that Lowerdeck or another program wrote."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowerdeck.backend import CHECKSUM_BYTES, Description, Signature, flatbuffer, verify_checksum
from lowerdeck.errors import FormatError
from lowerdeck.ir import Port, TensorType
from lowerdeck_tosa import checks, schema

FORMAT = "tosa"
_OPERATORS = {code: name for name, code in schema.CODES.items()}


@dataclass(frozen=True)
class Contents:
    """A summary of a TOSA file."""

    version: str
    signature: Signature
    """The model's inputs, outputs and state. In another program's file they are the graph's."""
    inputs: list[Port]
    """The inputs of the TOSA graph itself, in its own types."""
    outputs: list[Port]
    operators: Counter[str]
    """How often each operator occurs, not counting constants."""
    types: set[str]
    checks: Sequence[str] = ()
    """The message for each element of the last output, if the file has run-time checks."""


def read(data: bytes) -> Contents:
    """Summarize the bytes of a TOSA file, or raise a `FormatError`."""
    try:
        graph = flatbuffer.read(schema.GRAPH, data)
        version = "{major}.{minor}.{patch}".format(**graph["version"])
        if graph["version"]["major"] != 1:
            raise FormatError(f"it is TOSA {version}, not 1.0")
        messages, header = checks.from_header(
            memoryview(data)[schema.HEADER_OFFSET + CHECKSUM_BYTES :]
        )
        blocks = [block for region in graph["regions"] for block in region["blocks"]]
        return _contents(version, blocks, Signature.from_bytes(header), messages)
    except (LookupError, TypeError, ValueError) as error:
        raise FormatError(
            "it is corrupt, or uses types or operators that Lowerdeck does not read"
        ) from error


def _contents(
    version: str, blocks: list[dict[str, Any]], signature: Signature | None, messages: Sequence[str]
) -> Contents:
    tensors = {tensor["name"]: tensor for tensor in blocks[0]["tensors"]}
    inputs, outputs = (
        [
            Port(
                name,
                TensorType(schema.DTYPES[tensors[name]["type"]], tuple(tensors[name]["shape"])),
            )
            for name in blocks[0][side]
        ]
        for side in ("inputs", "outputs")
    )
    names = (_OPERATORS[operator["code"]] for block in blocks for operator in block["operators"])
    return Contents(
        version,
        signature or Signature(inputs, outputs),
        inputs,
        outputs,
        Counter(name for name in names if not name.startswith("CONST")),
        {
            schema.Type(tensor["type"]).name.lower()
            for block in blocks
            for tensor in block["tensors"]
        },
        messages,
    )


def load(path: Path) -> tuple[bytes, Contents]:
    """Verify a file's checksum, and return its bytes and their summary."""
    try:
        verify_checksum(path, schema.HEADER_OFFSET)
        data = path.read_bytes()
        return data, read(data)
    except FormatError as error:
        raise FormatError(
            f"{path} is not a readable .tosa file: {error}. Compile or copy it again."
        ) from None


def describe(path: Path) -> Description | None:
    """Return the description of a `.tosa` file, or None if the file has another format."""
    with path.open("rb") as file:
        if file.read(8)[4:] != schema.IDENTIFIER:
            return None
    data, contents = load(path)
    details = {
        "file_bytes": len(data),
        "version": contents.version,
        "graph_inputs": {port.name: str(port.type) for port in contents.inputs},
        "graph_outputs": {port.name: str(port.type) for port in contents.outputs},
        "types": sorted(contents.types),
        "operators": dict(sorted(contents.operators.items())),
    } | ({"checks": list(contents.checks)} if contents.checks else {})
    return Description(FORMAT, contents.signature.inputs, contents.signature.outputs, details)
