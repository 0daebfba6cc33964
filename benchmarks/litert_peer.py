"""Converts zoo models with litert-torch. This runs in that package's own environment.

Usage: python -m benchmarks.litert_peer FOLDER SUFFIX MODEL...
"""

import gc
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import litert_torch  # type: ignore[import-not-found]
import torch
from torch import nn

from benchmarks import architectures


def _convert(model: nn.Module, inputs: tuple[Any, ...], path: Path) -> float:
    """Write a model's file, and return the processor time that this took, export included."""
    gc.collect()
    start = time.process_time()
    litert_torch.convert(model, inputs).export(str(path))
    return time.process_time() - start


def main(folder: str, suffix: str, *names: str) -> None:
    torch.set_num_threads(1)
    # The first timed model must not pay for the converter's imports.
    toy = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU()).eval()
    with tempfile.TemporaryDirectory() as scratch:
        _convert(toy, (torch.ones(1, 2, 4, 4),), Path(scratch, "toy.tflite"))
    for name in names:
        model, make_inputs = architectures.load(name)
        path = Path(folder, name + suffix)
        seconds = _convert(model, make_inputs(), path)
        path.with_suffix(".json").write_text(json.dumps({"seconds": seconds}))


if __name__ == "__main__":
    main(*sys.argv[1:])
