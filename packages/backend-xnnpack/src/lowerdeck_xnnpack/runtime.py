"""Loads a `.pte` into the stock ExecuTorch runtime, which only the worker process imports."""

import importlib.util
from typing import Any

from lowerdeck import LowerdeckError
from lowerdeck.pte import PteFile


def require_installed(purpose: str = "Running a .pte", alternative: str = "") -> None:
    """Raise an error that names the extra to install, unless ExecuTorch can be imported."""
    if not importlib.util.find_spec("executorch"):
        raise LowerdeckError(
            f"{purpose} needs the ExecuTorch runtime, which is not installed; compiling does "
            f"not. Install the extra `lowerdeck-xnnpack[run]`. {alternative}".rstrip()
        )


def set_threads(count: int) -> None:
    """Set the number of threads, which must be done before any program is loaded."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(count)


def load(file: PteFile, enable_etdump: bool = False) -> tuple[Any, dict[str, Any]]:
    """Return the loaded program, and its methods by name, which share memory and so state."""
    from executorch.extension.pybindings import portable_lib

    program = portable_lib._load_program(
        str(file.path),
        enable_etdump=enable_etdump,
        program_verification=portable_lib.Verification.InternalConsistency,
        data_path=str(file.weights) if file.weights else None,
    )
    return program, {name: program.load_method(name) for name in file.description.methods}
