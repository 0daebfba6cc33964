"""The inputs and outputs of a file, where their types or number differ from the model's."""

from dataclasses import dataclass
from typing import Any, Literal

from lowerdeck.ir import TensorType, dtype_name


@dataclass(frozen=True)
class FileTensor:
    """One input or output of a compiled file, as the file itself stores it."""

    side: Literal["input", "output"]
    name: str
    type: TensorType
    conversion: str = ""
    """How the tensor differs from the model's, which the caller must convert. Empty if it does not.
    """

    def to_dict(self) -> dict[str, Any]:
        """Return the tensor's entry in the report's JSON."""
        quant = self.type.quant
        return {
            "side": self.side,
            "name": self.name,
            "dtype": dtype_name(self.type.dtype),
            "shape": list(self.type.max_shape),
            "conversion": self.conversion,
        } | ({"scale": quant.scale, "zero_point": quant.zero_point} if quant else {})
