"""The target option `name`, which prefixes a folder's files, functions and macros."""

import re
from typing import Any

import click

from lowerdeck.backend import Option

NAME_PATTERN = r"[A-Za-z][A-Za-z0-9_]*"

# A model's header with one of these names would hide the C library's.
_STANDARD_HEADERS = r"float|math|string|limits|std(def|int|io|lib|bool|arg)"


class _Name(click.ParamType[str]):
    name = "name"

    def __init__(self, reserved: str) -> None:
        self._reserved = reserved

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        if not isinstance(value, str) or not re.fullmatch(NAME_PATTERN, value):
            self.fail("it must be an ASCII letter and then letters, digits or underscores.")
        if re.fullmatch(f"{_STANDARD_HEADERS}|{self._reserved}", value, re.IGNORECASE):
            self.fail("the C library or the kernels use that name.")
        return value


def name_option(reserved: str = "") -> Option:
    """Return the option `name`, which every target that writes a C folder must list.

    `reserved` is a regular expression for names that would collide with the backend's own C.
    """
    return Option(
        "name",
        _Name(reserved),
        "What the model's C files, functions and macros begin with. Models in one firmware need "
        "different names.",
        default="model",
    )
