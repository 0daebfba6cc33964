"""What Lowerdeck records in a `.pte` beyond the format's own fields. Runtimes never read it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from lowerdeck.ir import Method

KEY = "lowerdeck.metadata"
"""The key of the metadata among the file's named data."""


@dataclass(frozen=True)
class Metadata:
    """The recorded facts. The defaults describe a file without them, such as ExecuTorch's own."""

    input_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each method, the model's names for its flat inputs."""
    minimum_runtime: str | None = None
    """The oldest release that runs the file, such as "ExecuTorch 1.2.0"."""
    scales: Mapping[str, Mapping[str, Sequence[float]]] = field(default_factory=dict)
    """For each method, the scale and zero point of each quantized input and output, by a name such
    as `input_0`. The format itself stores only their integer types.
    """
    details: Mapping[str, Any] = field(default_factory=dict)
    """The backend's own facts, for `lowerdeck inspect`."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    @staticmethod
    def decode(data: bytes) -> "Metadata":
        fields = json.loads(data)
        optional = (fields.get(name, {}) for name in ("scales", "details"))
        return Metadata(fields["input_names"], fields["minimum_runtime"], *optional)


def scales_of(method: Method) -> dict[str, tuple[float, int]]:
    """Return a method's entry in `Metadata.scales`."""
    return {
        f"{side}_{position}": (port.type.quant.scale, port.type.quant.zero_point)
        for side, ports in (("input", method.inputs), ("output", method.outputs))
        for position, port in enumerate(ports)
        if port.type and port.type.quant
    }
