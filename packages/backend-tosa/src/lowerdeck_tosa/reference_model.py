"""Runs Arm's reference model in Lowerdeck's worker process, since it can abort."""

import importlib.util
from collections.abc import Sequence

import numpy as np
import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Remote


class _Loaded:
    """A file loaded in the worker, which is the only process that imports `tosa_tools`."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        from tosa_tools import tosa_reference_model as model

        outputs, status = model.run(self._data, [x.contiguous().numpy() for x in inputs])
        if status == model.GraphStatus.TOSA_UNPREDICTABLE:
            raise ValueError(
                "TOSA leaves the result undefined for these inputs. Look for an index out of range."
            )
        if status != model.GraphStatus.TOSA_VALID:
            raise ValueError("the reference model finds the graph invalid.")
        return [torch.from_numpy(np.array(output)) for output in outputs]


class ReferenceModel:
    """Runs a TOSA file on tensors of the graph's own types, with no conversion."""

    def __init__(self, data: bytes | bytearray) -> None:
        if not importlib.util.find_spec("tosa_tools"):
            raise LowerdeckError(
                "Running a .tosa needs Arm's reference model, which is not installed; compiling "
                "does not. Install the extra `lowerdeck-tosa[run]`."
            )
        self._remote = Remote(_Loaded, bytes(data))

    @property
    def is_alive(self) -> bool:
        return self._remote.is_alive

    def run(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(self._remote.call("run", list(inputs)))
