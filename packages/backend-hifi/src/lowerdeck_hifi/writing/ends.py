"""The model's inputs and outputs, as the C header declares them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from lowerdeck.backend import Buffer, FileEnd
from lowerdeck.ir import Method, Port, TensorType, Value
from lowerdeck_hifi.calls import Pointer
from lowerdeck_hifi.emitter import Plan
from lowerdeck_hifi.writing.text import Identifiers, c_type, comment, number

_PUBLIC_TYPES = {torch.bool: "uint8_t", torch.int32: "int32_t", torch.int64: "int64_t"}


@dataclass(frozen=True)
class End:
    side: Literal["input", "output"]
    port: Port
    type: TensorType
    """As it lies in the arena."""
    offset: int
    function: str
    """The accessor, whose name in upper case begins the macros."""
    is_written: bool = False
    """An input that the model updates."""

    @property
    def notes(self) -> list[str]:
        return [
            *["channels-last"] * self.port.channels_last,
            *[f"quantized with {self.type.quant}"] * bool(self.type.quant),
        ]

    def to_file_end(self) -> FileEnd:
        return FileEnd(self.side, self.port.name, self.type, "; ".join(self.notes))

    def declaration(self) -> str:
        type, macro = self.type, self.function.upper()
        notes = [
            TensorType(type.dtype, type.shape).with_ranges(),
            *["channels-last"] * self.port.channels_last,
            *["each exactly 0 or 1"] * (type.dtype == torch.bool),
            *["which a run updates"] * self.is_written,
        ]
        facts: dict[str, float] = {"COUNT": type.max_elements, "BYTES": type.max_bytes}
        if type.quant:
            facts |= {"SCALE": type.quant.scale, "ZERO_POINT": type.quant.zero_point}
        element = _PUBLIC_TYPES.get(type.dtype) or c_type(type.dtype)
        pointer = f"{'const ' * (self.side == 'output')}{element} *"
        lines = [
            comment(f"{self.port.name}: {', '.join(notes)}"),
            *(
                f"#define {macro}_{fact} {number(x) if x >= 0 else f'({number(x)})'}"
                for fact, x in facts.items()
            ),
            f"static inline {pointer}{self.function}(void *arena)",
            f"{{\n    return ({pointer})(void *)((char *)arena + {self.offset});\n}}",
        ]
        return "\n" + "\n".join(lines) + "\n"


def find_ends(name: str, method: Method, plan: Plan) -> list[End]:
    """The tensor inputs, and then the tensor outputs."""
    graph, identifiers, ends = method.graph, Identifiers(), []
    sides: dict[Literal["input", "output"], zip[tuple[Port, Value, Pointer]]] = {
        "input": zip((p for p in method.inputs if p.type), graph.inputs, plan.inputs, strict=True),
        "output": zip(
            (p for p in method.outputs if p.type), graph.outputs, plan.outputs, strict=True
        ),
    }
    for side, tensors in sides.items():
        for port, value, place in tensors:
            assert isinstance(place.storage, Buffer)
            function = identifiers.new(f"{name}_{side}", port.name.removeprefix(side))
            is_written = side == "input" and value in graph.updates
            offset = place.storage.offset + place.offset
            ends.append(End(side, port, value.type, offset, function, is_written))
    return ends
