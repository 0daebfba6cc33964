"""Runs a float16 or bfloat16 model in PyTorch without rounding its intermediate results.

The file of such a model computes in float32. In a deep model, PyTorch's own rounding to 16 bits can
grow past any fixed tolerance, and then it is PyTorch that is off.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from lowerdeck.frontend.reference import Reference
from lowerdeck.ir import Port

_HALF_TYPES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Float32Reference:
    """A reference that computes in float32, and rounds only its results to their ports' types."""

    reference: Reference
    outputs: Sequence[Port]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        with _InFloat32():
            results = self.reference.run(inputs)
        return [
            y.to(port.type.dtype) if port.type else y
            for port, y in zip(self.outputs, results, strict=True)
        ]


class _InFloat32(TorchDispatchMode):
    """Widens the 16-bit operands of every operator that returns a new tensor."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # A view must stay a view of the model's own tensor, and a write must reach it.
        if not any(result.alias_info for result in func._schema.returns):
            args, kwargs = pytree.tree_map(_widened, (args, kwargs))
        return func(*args, **(kwargs or {}))


def _widened(operand: Any) -> Any:
    if isinstance(operand, torch.Tensor) and operand.dtype in _HALF_TYPES:
        return operand.float()
    return torch.float32 if isinstance(operand, torch.dtype) and operand in _HALF_TYPES else operand
