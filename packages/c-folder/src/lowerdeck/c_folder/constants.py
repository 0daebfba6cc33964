"""Writes constant tensors as C definitions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from lowerdeck.c_folder.plan import Constant
from lowerdeck.c_folder.syntax import Identifiers, comment, fill, number, string, wrapped
from lowerdeck.c_folder.types import C_TYPES
from lowerdeck.ir import TensorType, raw_bytes

_MOST_LISTED_ELEMENTS = 64
_BYTES_PER_LINE = 1024
_BYTES_PER_PIECE = 256 * _BYTES_PER_LINE
_LINE_BREAK = b'"\n    "'
_ESCAPES = np.frombuffer(b"".join(b"\\x%02x" % byte for byte in range(256)), np.uint32)


@dataclass(frozen=True, eq=False)
class Escaped:
    """The lines of string literals that hold a tensor's bytes, without the outermost quotes.

    They are four times as large as the tensor, so they are generated only while a file is written.
    """

    data: torch.Tensor

    def __len__(self) -> int:
        breaks = math.ceil(self.data.nbytes / _BYTES_PER_LINE) - 1
        return _ESCAPES.itemsize * self.data.nbytes + len(_LINE_BREAK) * breaks

    def __iter__(self) -> Iterator[bytes]:
        data = np.frombuffer(raw_bytes(self.data), np.uint8)
        width = _ESCAPES.itemsize * _BYTES_PER_LINE
        for start in range(0, len(data), _BYTES_PER_PIECE):
            text = _ESCAPES[data[start : start + _BYTES_PER_PIECE]].tobytes()
            if start:
                yield _LINE_BREAK
            yield _LINE_BREAK.join(text[at : at + width] for at in range(0, len(text), width))


Text = list[str | Escaped]
"""The consecutive parts of a C file."""


class ConstantTable:
    """The constants of one C file. Each is defined on its first use, so none is unused."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._identifiers = Identifiers()
        self._arrays: dict[Constant, str] = {}
        self._definitions: Text = []

    @property
    def total_bytes(self) -> int:
        return sum(constant.data.nbytes for constant in self._arrays)

    def array(self, constant: Constant) -> str:
        """Return the C expression for the array of a constant's elements."""
        if constant not in self._arrays:
            self._arrays[constant] = self._define(constant)
        return self._arrays[constant]

    def to_text(self) -> Text:
        """Return the definitions of all the constants that were used so far."""
        blocks = [fill("constants.h", alignment=self._alignment)]
        if any(constant.section for constant in self._arrays):
            blocks.append(fill("sections.h", alignment=self._alignment))
        return ["\n".join(blocks), *self._definitions]

    def _define(self, constant: Constant) -> str:
        data, name = constant.data, self._identifiers.new("c", constant.name)
        type, count = C_TYPES[data.dtype], data.numel()
        heading = comment(f"{constant.name} {TensorType.of(data)}".strip())
        placement = "LOWERDECK_CONSTANT"
        if constant.section:
            placement = f"LOWERDECK_CONSTANT_IN({string(constant.section)})"
        if count <= _MOST_LISTED_ELEMENTS:
            head = f"static const {type} {name}[] {placement} = {{"
            elements = map(number, data.flatten().tolist())
            self._definitions.append(f"\n{heading}\n{wrapped(head, elements, '};', indent=0)}\n")
            return name
        opening = (
            f"\n{heading}\nstatic const union {{\n    char bytes[{data.nbytes} + 1];\n"
            f'    {type} values[{count}];\n}} {name} {placement} = {{\n    "'
        )
        self._definitions += [opening, Escaped(data), '"};\n']
        return f"{name}.values"
