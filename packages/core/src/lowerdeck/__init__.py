"""Lowerdeck compiles PyTorch models for edge hardware. Start with `compile`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from lowerdeck.errors import LowerdeckError, UnsupportedError

if TYPE_CHECKING:
    from lowerdeck.compiler import compile
    from lowerdeck.dataset import Dataset
    from lowerdeck.program import Program
    from lowerdeck.quantize import Quantize

__all__ = ["Dataset", "LowerdeckError", "Program", "Quantize", "UnsupportedError", "compile"]

# Other distributions add subpackages, which an editable install leaves in folders of their own.
__path__ = pkgutil.extend_path(__path__, __name__)

# Loaded on first use, since they import torch and the command line must start without it.
_LAZY = {
    "compile": "lowerdeck.compiler",
    "Dataset": "lowerdeck.dataset",
    "Program": "lowerdeck.program",
    "Quantize": "lowerdeck.quantize",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lowerdeck' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
