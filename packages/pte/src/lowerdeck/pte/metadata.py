"""What Lowerdeck records in a `.pte` beyond the format's own fields. Runtimes never read it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

KEY = "lowerdeck.metadata"
"""The key of the metadata among the file's named data."""


@dataclass(frozen=True)
class Metadata:
    """The recorded facts. The defaults describe a file without them, such as ExecuTorch's own."""

    input_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For each method, the model's names for its flat inputs."""
    minimum_runtime: str | None = None
    """The oldest release that runs the file, such as "ExecuTorch 1.2.0"."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self), separators=(",", ":")).encode()

    @staticmethod
    def decode(data: bytes) -> "Metadata":
        fields = json.loads(data)
        return Metadata(fields["input_names"], fields["minimum_runtime"])
