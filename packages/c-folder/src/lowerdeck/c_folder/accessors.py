"""The functions and macros of `NAME.h` that give the model's inputs and outputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from lowerdeck.backend import Buffer, FileTensor
from lowerdeck.c_folder.plan import Plan, Pointer
from lowerdeck.c_folder.syntax import Identifiers, comment, number
from lowerdeck.c_folder.types import C_TYPES
from lowerdeck.ir import Method, Port, TensorType, Value

_Side = Literal["input", "output"]

# Firmware gets the fixed-width names, whichever types the kernels are given.
_HEADER_TYPES = C_TYPES | {torch.bool: "uint8_t", torch.int32: "int32_t", torch.int64: "int64_t"}


@dataclass(frozen=True)
class Accessor:
    """One input or output tensor, and the C function that returns its address."""

    side: _Side
    port: Port
    type: TensorType
    """The type as stored in the arena, which may be quantized or channels-last."""
    offset: int
    function: str
    """The name of the C function. In upper case, it is the prefix of the tensor's macros."""
    is_updated: bool = False
    """Whether the tensor is an input that the model updates in place."""

    def for_report(self) -> FileTensor:
        """Return the tensor as the report lists it among the file's inputs and outputs."""
        notes = [
            *["channels-last"] * self.port.channels_last,
            *[f"quantized with {self.type.quant}"] * bool(self.type.quant),
        ]
        return FileTensor(self.side, self.port.name, self.type, "; ".join(notes))

    def declaration(self) -> str:
        """Return the comment, the macros and the function that the header has for the tensor."""
        type, macro = self.type, self.function.upper()
        notes = [
            TensorType(type.dtype, type.shape).with_ranges(),
            *["channels-last"] * self.port.channels_last,
            *["each exactly 0 or 1"] * (type.dtype == torch.bool),
            *["which a run updates"] * self.is_updated,
        ]
        facts: dict[str, float] = {"COUNT": type.max_elements, "BYTES": type.max_bytes}
        if type.quant:
            facts |= {"SCALE": type.quant.scale, "ZERO_POINT": type.quant.zero_point}
        element = _HEADER_TYPES[type.dtype]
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


def accessors_of(name: str, method: Method, plan: Plan) -> list[Accessor]:
    """Return an accessor for each tensor input, and then for each tensor output."""
    graph, identifiers, accessors = method.graph, Identifiers(), []
    sides: list[tuple[_Side, Sequence[Port], Sequence[Value], Sequence[Pointer]]] = [
        ("input", method.inputs, graph.inputs, plan.inputs),
        ("output", method.outputs, graph.outputs, plan.outputs),
    ]
    for side, ports, values, addresses in sides:
        tensor_ports = (port for port in ports if port.type)
        for port, value, address in zip(tensor_ports, values, addresses, strict=True):
            assert isinstance(address.storage, Buffer)
            function = identifiers.new(f"{name}_{side}", port.name.removeprefix(side))
            is_updated = side == "input" and value in graph.updates
            offset = address.storage.offset + address.offset
            accessors.append(Accessor(side, port, value.type, offset, function, is_updated))
    return accessors
