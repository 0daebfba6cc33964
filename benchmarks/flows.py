"""The flows from an exported float32 model to a file: Lowerdeck's, ExecuTorch's and ONNX's."""

from importlib.metadata import version
from pathlib import Path

import torch
from torch.export import ExportedProgram

import lowerdeck as ld
from benchmarks.builds import Flow


def _write_with_lowerdeck(exported: ExportedProgram, path: Path) -> None:
    ld.compile(exported, target="xnnpack").save(path)


def _write_for_avx2(exported: ExportedProgram, path: Path) -> None:
    ld.compile(exported, target="xnnpack", options={"tune_for": "avx2"}).save(path)


def choices_of(tuned: Path) -> Path:
    """Return the file of the choices behind a file that was tuned for this machine."""
    return tuned.with_suffix(".choices")


def _write_for_host(exported: ExportedProgram, path: Path) -> None:
    """Compile with `tune_for="host"`. That times the layers, so nothing else may run."""
    options = {"tune_for": "host", "save_choices": choices_of(path)}
    ld.compile(exported, target="xnnpack", options=options).save(path)


def _write_with_executorch(exported: ExportedProgram, path: Path) -> None:
    # Imported here, since it takes seconds and a run from the cache does not need it.
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.backends.xnnpack.utils.configs import get_transform_passes
    from executorch.exir import to_edge_transform_and_lower

    lowered = to_edge_transform_and_lower(
        exported, partitioner=[XnnpackPartitioner()], transform_passes=get_transform_passes()
    )
    with path.open("wb") as file:
        lowered.to_executorch().write_to_file(file)


def _write_onnx(exported: ExportedProgram, path: Path) -> None:
    torch.onnx.export(exported, f=path, external_data=False, verbose=False)


LOWERDECK = Flow("lowerdeck", ".pte", _write_with_lowerdeck)
FOR_AVX2 = Flow("lowerdeck-avx2", ".pte", _write_for_avx2, warms_up_as=LOWERDECK)
FOR_HOST = Flow("lowerdeck-host", ".pte", _write_for_host, warms_up_as=LOWERDECK)
EXECUTORCH = Flow(f"executorch-{version('executorch')}", ".pte", _write_with_executorch)
ONNX = Flow(f"torch-{version('torch')}", ".onnx", _write_onnx)
