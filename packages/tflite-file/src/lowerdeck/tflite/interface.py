"""What Lowerdeck records in a `.tflite` beyond the format's own fields. Runtimes never read it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lowerdeck.backend import port_from_json, port_to_json
from lowerdeck.ir import Expr, Port, Symbol, dims
from lowerdeck.tflite.model import Model

_KEY = "lowerdeck"


@dataclass(frozen=True)
class MethodInterface:
    """How a method's inputs and outputs in the model correspond to those of its subgraph.

    The subgraph takes the `inputs` that are tensors. It returns the `outputs` that are tensors or
    dynamic sizes, and then the new value of each input that is `written`.
    """

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    written: Sequence[int] = ()
    """The positions, among the subgraph's inputs, of those that the model writes."""


@dataclass(frozen=True)
class Interface:
    """The facts that a session needs, beyond the file's tensors, to run it as the model runs."""

    methods: Mapping[str, MethodInterface]
    runtime: str = ""
    """The runtime that the file was compiled for, which is empty in a file from another tool."""
    checks: Sequence[str] = field(default_factory=list)
    """The message of each run-time check, in the order of the checks' numbers."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """The backend's own facts, for `lowerdeck inspect`."""

    def store_in(self, model: Model) -> None:
        """Add the interface to a model's metadata."""
        methods = {
            name: {
                "inputs": list(map(_encode_port, each.inputs)),
                "outputs": list(map(_encode_port, each.outputs)),
                "written": list(each.written),
            }
            for name, each in self.methods.items()
        }
        document = {"runtime": self.runtime, "methods": methods, "checks": list(self.checks)}
        document |= {"details": self.details} if self.details else {}
        model.metadata[_KEY] = json.dumps(document, separators=(",", ":")).encode()

    @staticmethod
    def of(model: Model) -> "Interface":
        """Return the interface that a model stores, or else the one that its tensors imply."""
        if _KEY not in model.metadata:
            return _implied_by(model)
        document = json.loads(model.metadata[_KEY])
        methods = {
            name: MethodInterface(
                list(map(_decode_port, each["inputs"])),
                list(map(_decode_port, each["outputs"])),
                each["written"],
            )
            for name, each in document["methods"].items()
        }
        return Interface(
            methods, document["runtime"], document["checks"], document.get("details", {})
        )


def _implied_by(model: Model) -> Interface:
    methods = {}
    for name, position in (model.signatures or {"forward": 0}).items():
        subgraph = model.subgraphs[position]
        sides = subgraph.inputs, subgraph.outputs
        inputs, outputs = ([Port(x.name, x.type) for x in side] for side in sides)
        methods[name] = MethodInterface(inputs, outputs)
    return Interface(methods)


def _encode_port(port: Port) -> dict[str, Any]:
    """Encode a port. Of a dynamic size only its range is kept, since the file checks the rest."""
    if isinstance(port.literal, Expr):
        return {"name": port.name, "size": _range(port.literal)}
    entry = port_to_json(port)
    if port.type and not port.type.is_static:
        entry["least_shape"] = list(map(dims.lower, port.type.shape))
    return entry


def _range(size: Expr) -> list[int]:
    return [dims.lower(size), dims.upper(size)]


def _decode_port(entry: dict[str, Any]) -> Port:
    if "size" in entry:
        return Port(entry["name"], literal=dims.of(Symbol(entry["name"], *entry["size"])))
    port = port_from_json(entry)
    if not port.type or "least_shape" not in entry:
        return port
    ranges = enumerate(zip(entry["least_shape"], port.type.max_shape, strict=True))
    shape = (
        high if low == high else dims.of(Symbol(f"{port.name}_{axis}", low, high))
        for axis, (low, high) in ranges
    )
    return replace(port, type=port.type.with_shape(shape))
