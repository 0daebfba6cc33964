"""Writes constant tensors as C definitions."""

import numpy as np

from lowerdeck.c_folder.plan import Constant
from lowerdeck.c_folder.syntax import Identifiers, comment, fill, number, string, wrapped
from lowerdeck.c_folder.types import C_TYPES
from lowerdeck.ir import TensorType, raw_bytes

_MOST_LISTED_ELEMENTS = 64
_BYTES_PER_LINE = 1024
_ESCAPES = np.frombuffer(b"".join(b"\\x%02x" % byte for byte in range(256)), np.uint32)


class ConstantTable:
    """The constants of one C file. Each is defined on its first use, so none is unused."""

    def __init__(self, alignment: int) -> None:
        self._alignment = alignment
        self._identifiers = Identifiers()
        self._arrays: dict[Constant, str] = {}
        self._definitions: list[str] = []

    @property
    def total_bytes(self) -> int:
        return sum(constant.data.nbytes for constant in self._arrays)

    def array(self, constant: Constant) -> str:
        """Return the C expression for the array of a constant's elements."""
        if constant not in self._arrays:
            self._arrays[constant] = self._define(constant)
        return self._arrays[constant]

    def to_text(self) -> str:
        """Return the definitions of all the constants that were used so far."""
        blocks = [fill("constants.h", alignment=self._alignment)]
        if any(constant.section for constant in self._arrays):
            blocks.append(fill("sections.h", alignment=self._alignment))
        return "\n".join([*blocks, *(f"{each}\n" for each in self._definitions)])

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
            self._definitions.append(f"{heading}\n{wrapped(head, elements, '};', indent=0)}")
            return name
        escaped = _ESCAPES[np.frombuffer(raw_bytes(data), np.uint8)].tobytes().decode()
        width = 4 * _BYTES_PER_LINE
        lines = '"\n    "'.join(escaped[at : at + width] for at in range(0, len(escaped), width))
        self._definitions.append(
            f"{heading}\nstatic const union {{\n    char bytes[{data.nbytes} + 1];\n"
            f'    {type} values[{count}];\n}} {name} {placement} = {{\n    "{lines}"}};'
        )
        return f"{name}.values"
