"""Writes C literals, comments and identifiers. No name that a user chose can break out of them."""

import math
import re
from collections.abc import Iterable
from importlib import resources

import numpy as np

from lowerdeck.ir import Origin

_LINE_WIDTH = 100
_LONGEST_IDENTIFIER = 48


def number(x: float) -> str:
    """Return the literal for an int, or the shortest one that reads back as the same float32."""
    if not isinstance(x, float):
        # C reads -9223372036854775808 as the negation of a number too large for a long long.
        return f"({x + 1} - 1)" if x == -(2**63) else str(int(x))
    with np.errstate(over="ignore"):
        narrow = np.float32(x)
    if math.isnan(narrow):
        return "NAN"
    return f"{narrow!s}f" if math.isfinite(narrow) else "INFINITY" if x > 0 else "-INFINITY"


def comment(text: str) -> str:
    """Return a comment that shows any text in printable ASCII.

    `*`, `?` and `\\` are spelled as code points too, since they could close the comment, form a
    trigraph or splice lines.
    """
    safe = re.sub(r"[^ -~]|[*?\\]", lambda found: f"<U+{ord(found[0]):04X}>", text)
    return f"/* {safe} */"


def string(text: str) -> str:
    """Return a string literal that holds any text in UTF-8."""
    encoded = text.encode(errors="backslashreplace")
    # Escapes are octal, since a hexadecimal one would swallow the digits after it.
    escaped = re.sub(rb'[^ -~]|["?\\]', lambda found: b"\\%03o" % found[0][0], encoded)
    return f'"{escaped.decode()}"'


def layer_label(origin: Origin) -> str:
    """Return a layer's name, operator and source line, without the source file's folder."""
    frame = origin.frame
    line = re.split(r"[/\\]", str(frame))[-1] if frame else ""
    return f"{origin.module}: " * bool(origin.module) + ", ".join(filter(None, (origin.op, line)))


class Identifiers:
    """Makes C identifiers that resemble given names, and that differ even in upper case."""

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
    """Join items with commas between `head` and `tail`, breaking lines only between items."""
    lines, words = [" " * indent + head], [f"{item}," for item in items] or [","]
    words[-1] = words[-1][:-1] + tail
    for position, word in enumerate(words):
        joined = f"{lines[-1]}{' ' * bool(position)}{word}"
        if len(joined) <= _LINE_WIDTH:
            lines[-1] = joined
        else:
            lines.append(" " * (indent + 4) + word)
    return "\n".join(lines)


def fill(template: str, **fields: object) -> str:
    """Return a file of `templates/` with each `@field@` replaced.

    The fields' own text is not searched, so a user's name may contain `@name@`.
    """
    text = (resources.files(__package__) / "templates" / template).read_text(encoding="ascii")
    return re.sub(r"@(\w+)@", lambda found: str(fields[found[1]]), text)
