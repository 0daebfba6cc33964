"""`lowerdeck.json`: what `lowerdeck inspect` and the runner need to know about a folder."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowerdeck.backend import Signature, port_from_json, port_to_json
from lowerdeck.c_folder.options import NAME_PATTERN
from lowerdeck.errors import FormatError

FILE_NAME = "lowerdeck.json"

_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    """The contents of `lowerdeck.json`."""

    format: str
    """The name of the `FolderFormat` that wrote the folder."""
    name: str
    """The prefix of the model's C files and functions."""
    signature: Signature
    """The inputs and outputs. The state is not listed, since it stays inside the arena."""
    offsets: Sequence[int]
    """The offset in the arena of each tensor input, and then of each tensor output."""
    arena_bytes: int
    """The size of the arena, including the scratch."""
    calls: Sequence[str]
    """The function and the layer of each call, for error messages."""
    details: Mapping[str, Any]
    """The facts that `lowerdeck inspect` shows."""
    check_messages: Sequence[str]
    """The messages of the model's checks, in the order of their statuses."""

    def to_text(self) -> str:
        document = {
            "format": self.format,
            "version": _VERSION,
            "name": self.name,
            "inputs": list(map(port_to_json, self.signature.inputs)),
            "outputs": list(map(port_to_json, self.signature.outputs)),
            "written_inputs": self.signature.updates,
            "offsets": self.offsets,
            "arena_bytes": self.arena_bytes,
            "details": self.details,
            "calls": self.calls,
            "check_messages": self.check_messages,
        }
        return json.dumps(document, indent=1) + "\n"


def read(folder: Path, format: str) -> Manifest | None:
    """Return a folder's manifest, or None if it has none or is of another format."""
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    try:
        document = json.loads(path.read_bytes())
        return _parse(document) if document["format"] == format else None
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is not readable: {error}. Compile or copy it again.") from error


def _parse(document: dict[str, Any]) -> Manifest:
    if document["version"] != _VERSION:
        raise ValueError(f"it is of version {document['version']}, not {_VERSION}")
    inputs, outputs = (list(map(port_from_json, document[side])) for side in ("inputs", "outputs"))
    name, offsets, size = document["name"], document["offsets"], int(document["arena_bytes"])
    types = [port.type for port in (*inputs, *outputs) if port.type]
    fits = (0 <= at <= size - type.max_bytes for at, type in zip(offsets, types, strict=True))
    if not re.fullmatch(NAME_PATTERN, name) or not all(fits):
        raise ValueError("its name or its offsets are corrupt")
    signature = Signature(inputs, outputs, updates=document["written_inputs"])
    details, messages = dict(document["details"]), list(document.get("check_messages", ()))
    format, calls = document["format"], document["calls"]
    return Manifest(format, name, signature, offsets, size, calls, details, messages)
