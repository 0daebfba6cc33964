"""`lowerdeck.json`: what `inspect` and the runner need to know of a folder."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lowerdeck.backend import Description, Signature, port_from_json, port_to_json
from lowerdeck.errors import FormatError

FORMAT = "hifi"
FILE_NAME = "lowerdeck.json"

_VERSION = 1


@dataclass(frozen=True)
class Manifest:
    name: str
    signature: Signature
    """It lists no state, which stays inside the arena."""
    offsets: Sequence[int]
    """Of each tensor input and then each tensor output in the arena."""
    arena_bytes: int
    """With the scratch."""
    calls: Sequence[str]
    """What to call each call in an error."""
    details: Mapping[str, Any]
    """For `inspect`."""
    check_messages: Sequence[str]
    """What the model's checks require, in the order of their statuses."""

    def to_text(self) -> str:
        document = {
            "format": FORMAT,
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


def read(folder: Path) -> Manifest | None:
    """None for a folder of another kind."""
    path = folder / FILE_NAME
    if not path.is_file():
        return None
    try:
        document = json.loads(path.read_bytes())
        return _parse(document) if document["format"] == FORMAT else None
    except (LookupError, OSError, TypeError, ValueError) as error:
        raise FormatError(f"{path} is not readable: {error}. Compile or copy it again.") from error


def _parse(document: dict[str, Any]) -> Manifest:
    if document["version"] != _VERSION:
        raise ValueError(f"it is of version {document['version']}, not {_VERSION}")
    inputs, outputs = (list(map(port_from_json, document[side])) for side in ("inputs", "outputs"))
    name, offsets, size = document["name"], document["offsets"], int(document["arena_bytes"])
    types = [port.type for port in (*inputs, *outputs) if port.type]
    fits = (0 <= at <= size - type.max_bytes for at, type in zip(offsets, types, strict=True))
    if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or not all(fits):
        raise ValueError("its name or its offsets are corrupt")
    signature = Signature(inputs, outputs, updates=document["written_inputs"])
    details, messages = dict(document["details"]), list(document.get("check_messages", ()))
    return Manifest(name, signature, offsets, size, document["calls"], details, messages)


def describe(path: Path) -> Description | None:
    found = read(path)
    if found is None:
        return None
    details = {"name": found.name, **found.details}
    return Description(FORMAT, found.signature.inputs, found.signature.outputs, details)
