"""Runs a `.tosa` file with the model's own inputs, outputs and state."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Runner
from lowerdeck.ir import Port
from lowerdeck_tosa import reader, schema
from lowerdeck_tosa.reference_model import ReferenceModel


def _narrowed(name: str, x: torch.Tensor) -> torch.Tensor:
    stored = x.detach().to(schema.DTYPES[schema.TYPES[x.dtype]])
    if x.dtype == torch.int64 and len(misfits := x[stored != x]):
        raise LowerdeckError(
            f"`{name}` holds {misfits[0]}, but TOSA has no int64: the file takes it as int32."
        )
    return stored


def _to_file(port: Port, x: torch.Tensor) -> torch.Tensor:
    return _narrowed(port.name, x.permute(0, 2, 3, 1) if port.channels_last else x)


def _from_file(port: Port, stored: torch.Tensor) -> torch.Tensor:
    assert port.type
    x = stored.to(port.type.dtype)
    return x.permute(0, 3, 1, 2) if port.channels_last else x.reshape(port.type.max_shape)


class _Session:
    def __init__(self, path: Path) -> None:
        data, contents = reader.load(path)
        self._signature = contents.signature
        self._state = [_narrowed(name, initial) for name, initial in self._signature.state]
        self._model = ReferenceModel(data)

    @property
    def is_alive(self) -> bool:
        return self._model.is_alive

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        signature = self._signature
        given = [(port, x) for port, x in zip(signature.inputs, inputs, strict=True) if port.type]
        results = iter(self._model.run([*(_to_file(port, x) for port, x in given), *self._state]))
        outputs = [
            _from_file(port, next(results)) if port.type else port.literal
            for port in signature.outputs
        ]
        for index, result in zip(signature.updates, results, strict=True):
            if index < len(given):
                port, x = given[index]
                x.detach().copy_(_from_file(port, result))
            else:
                slot = index - len(given)
                self._state[slot] = result.reshape(self._state[slot].shape)
        return outputs


RUNNER = Runner("tosa-reference-model", _Session, lambda found: found.format == reader.FORMAT)
