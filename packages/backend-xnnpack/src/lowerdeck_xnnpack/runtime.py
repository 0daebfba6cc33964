"""Loads a `.pte` in the stock ExecuTorch runtime."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Description
from lowerdeck.ir import Port
from lowerdeck.pte import describe, find_weights


class Files(NamedTuple):
    program: str
    weights: str | None


def locate(path: Path) -> tuple[Files, Description]:
    if not importlib.util.find_spec("executorch"):
        raise LowerdeckError(
            "Running a .pte needs the ExecuTorch runtime, which is not installed; compiling does "
            "not. Install the extra `lowerdeck-xnnpack[run]`."
        )
    description = describe(path)
    assert description
    weights = find_weights(path, description)
    return Files(str(path.resolve()), str(weights.resolve()) if weights else None), description


def load(files: Files, enable_etdump: bool = False) -> Any:
    """For the worker, which is the only process that imports ExecuTorch."""
    from executorch.extension.pybindings import portable_lib

    return portable_lib._load_program(
        files.program,
        enable_etdump=enable_etdump,
        program_verification=portable_lib.Verification.InternalConsistency,
        data_path=files.weights,
    )


def lay_out(ports: Sequence[Port], inputs: Sequence[Any]) -> list[Any]:
    """The runtime copies an input's bytes as they lie, whatever its strides say."""
    formats = {True: torch.channels_last, False: torch.contiguous_format}
    return [
        x.contiguous(memory_format=formats[port.channels_last]) if port.type else port.literal
        for port, x in zip(ports, inputs, strict=True)
    ]
