"""Constant tensors as C definitions."""

import numpy as np

from lowerdeck.ir import TensorType, raw_bytes
from lowerdeck_hifi.calls import ALIGNMENT, Constant
from lowerdeck_hifi.writing.text import Identifiers, c_type, comment, fill, number, wrapped

_MOST_LISTED_ELEMENTS = 64
_BYTES_PER_LINE = 1024
_ESCAPES = np.frombuffer(b"".join(b"\\x%02x" % byte for byte in range(256)), np.uint32)


class ConstantTable:
    """Defines each constant when it is first asked for, so that the header has no unused one."""

    def __init__(self) -> None:
        self._identifiers = Identifiers()
        self._arrays: dict[Constant, str] = {}
        self._definitions: list[str] = []

    @property
    def total_bytes(self) -> int:
        return sum(constant.data.nbytes for constant in self._arrays)

    def array(self, constant: Constant) -> str:
        """The C expression for a constant's elements."""
        if constant not in self._arrays:
            self._arrays[constant] = self._define(constant)
        return self._arrays[constant]

    def to_text(self) -> str:
        definitions = "".join(f"\n{each}\n" for each in self._definitions)
        return fill("model_constants.h", alignment=ALIGNMENT, constants=definitions).rstrip() + "\n"

    def _define(self, constant: Constant) -> str:
        data, name = constant.data, self._identifiers.new("c", constant.name)
        type, count = c_type(data.dtype), data.numel()
        heading = comment(f"{constant.name} {TensorType.of(data)}".strip())
        if count <= _MOST_LISTED_ELEMENTS:
            head = f"static const {type} {name}[] LOWERDECK_CONSTANT = {{"
            elements = map(number, data.flatten().tolist())
            self._definitions.append(f"{heading}\n{wrapped(head, elements, '};', indent=0)}")
            return name
        escaped = _ESCAPES[np.frombuffer(raw_bytes(data), np.uint8)].tobytes().decode()
        width = 4 * _BYTES_PER_LINE
        lines = '"\n    "'.join(escaped[at : at + width] for at in range(0, len(escaped), width))
        self._definitions.append(
            f"{heading}\nstatic const union {{\n    char bytes[{data.nbytes} + 1];\n"
            f'    {type} values[{count}];\n}} {name} LOWERDECK_CONSTANT = {{\n    "{lines}"}};'
        )
        return f"{name}.values"
