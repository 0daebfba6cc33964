"""C's literals, comments and identifiers. Nothing that a user names can escape from them."""

import functools
import math
import re
from collections.abc import Iterable
from importlib import resources

import numpy as np
import torch

from lowerdeck.ir import Origin
from lowerdeck_hifi.calls import TYPE_CODES

WIDTH = 100

C_TYPES = {
    "f32": "float",
    "i8": "int8_t",
    "u8": "uint8_t",
    "i16": "int16_t",
    # As nnlib spells these two. int32_t and int64_t may be long, whose pointers do not convert.
    "i32": "int",
    "i64": "long long",
}

_LONGEST_IDENTIFIER = 48


def c_type(dtype: torch.dtype) -> str:
    return C_TYPES[TYPE_CODES[dtype]]


def number(x: float) -> str:
    """An int, or the shortest text that gives a float32 back."""
    if not isinstance(x, float):
        # The least long long is the negation of a number that is none.
        return f"({x + 1} - 1)" if x == -(2**63) else str(int(x))
    with np.errstate(over="ignore"):
        narrow = np.float32(x)
    if math.isnan(narrow):
        return "NAN"
    return f"{narrow!s}f" if math.isfinite(narrow) else "INFINITY" if x > 0 else "-INFINITY"


def comment(text: str) -> str:
    """Without `*`, `?`, `\\` and line ends, no text can close a comment or splice lines."""
    safe = re.sub(r"[^ -~]|[*?\\]", lambda found: f"<U+{ord(found[0]):04X}>", text)
    return f"/* {safe} */"


def string(text: str) -> str:
    """A literal in UTF-8. Escapes are octal, as a hexadecimal one would swallow the next digits."""
    encoded = text.encode(errors="backslashreplace")
    escaped = re.sub(rb'[^ -~]|["?\\]', lambda found: b"\\%03o" % found[0][0], encoded)
    return f'"{escaped.decode()}"'


def label(origin: Origin) -> str:
    """A layer's name, its operator and its line. The folder of the source file is left out."""
    frame = origin.frame
    place = re.split(r"[/\\]", str(frame))[-1] if frame else ""
    return f"{origin.module}: " * bool(origin.module) + ", ".join(filter(None, (origin.op, place)))


class Identifiers:
    """Hands out identifiers that resemble given names, and differ even in upper case."""

    def __init__(self) -> None:
        self._taken: set[str] = set()

    def new(self, prefix: str, name: str) -> str:
        words = re.findall("[A-Za-z0-9]+", name)
        base = unique = "_".join([prefix, *words])[: len(prefix) + _LONGEST_IDENTIFIER].rstrip("_")
        repeat = 1
        while unique.upper() in self._taken:
            repeat += 1
            unique = f"{base}_{repeat}"
        self._taken.add(unique.upper())
        return unique


def wrapped(head: str, items: Iterable[str], tail: str, indent: int) -> str:
    """A list with commas, which breaks only between its items."""
    lines, pieces = [" " * indent + head], [f"{item}," for item in items] or [","]
    pieces[-1] = pieces[-1][:-1] + tail
    for position, piece in enumerate(pieces):
        joined = f"{lines[-1]}{' ' * bool(position)}{piece}"
        lines[-1:] = [joined] if len(joined) <= WIDTH else [lines[-1], " " * (indent + 4) + piece]
    return "\n".join(lines)


@functools.cache
def packaged(folder: str) -> dict[str, str]:
    """The C files of one of the package's folders, by name."""
    files = (resources.files("lowerdeck_hifi") / "c" / folder).iterdir()
    return dict(sorted((file.name, file.read_text(encoding="ascii")) for file in files))


def fill(template: str, **fields: object) -> str:
    """A template with each `@field@` replaced, in one pass, so that a field's own text stays."""
    return re.sub(r"@(\w+)@", lambda found: str(fields[found[1]]), packaged("templates")[template])
