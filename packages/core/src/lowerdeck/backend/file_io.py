"""The inputs and outputs of a file whose types or state differ from the model's."""

from dataclasses import dataclass
from typing import Any, Literal

from lowerdeck.ir import TensorType, dtype_name


@dataclass(frozen=True)
class FileTensor:
    """One tensor that the file takes or gives."""

    side: Literal["input", "output"]
    name: str
    type: TensorType
    conversion: str = ""
    """What the caller does about it, where it is not the model's tensor as it is."""

    def to_dict(self) -> dict[str, Any]:
        quant = self.type.quant
        return {
            "side": self.side,
            "name": self.name,
            "dtype": dtype_name(self.type.dtype),
            "shape": list(self.type.max_shape),
            "conversion": self.conversion,
        } | ({"scale": quant.scale, "zero_point": quant.zero_point} if quant else {})
