"""Compiles models of the Hugging Face hub, in the form that an app's runner calls."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowerdeck_pretrained.comparison import Comparison
    from lowerdeck_pretrained.compiling import CompiledModel, compile_pretrained

__all__ = ["Comparison", "CompiledModel", "compile_pretrained"]

# Loaded on first use, since they import `transformers` and the command line must start without it.
_LAZY = {
    "Comparison": "lowerdeck_pretrained.comparison",
    "CompiledModel": "lowerdeck_pretrained.compiling",
    "compile_pretrained": "lowerdeck_pretrained.compiling",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'lowerdeck_pretrained' has no attribute '{name}'")
    return getattr(importlib.import_module(_LAZY[name]), name)
