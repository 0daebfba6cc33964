"""Runs a `.tosa` file with the model's own inputs, outputs and state."""

from pathlib import Path

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import FunctionSession, Runner, Session
from lowerdeck_tosa import checks, reader, schema
from lowerdeck_tosa.reference_model import ReferenceModel


def _narrowed(name: str, x: torch.Tensor) -> torch.Tensor:
    stored = x.to(schema.DTYPES[schema.TYPES[x.dtype]])
    if x.dtype == torch.int64 and len(misfits := x[stored != x]):
        raise LowerdeckError(
            f"`{name}` holds {misfits[0]}, but TOSA has no int64: the file takes it as int32."
        )
    return stored


def _open(path: Path) -> Session:
    data, contents = reader.load(path)
    model, names = ReferenceModel(data), [port.name for port in contents.inputs]
    signature = contents.signature

    def run(operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """The file leaves out empty tensors."""
        outputs = model.run(list(map(_narrowed, names, (x for x in operands if x.numel()))))
        if contents.checks:
            checks.raise_if_failed(contents.checks, outputs.pop())
        results = iter(outputs)
        sizes = [port.type.max_elements for port in signature.outputs if port.type]
        sizes += [operands[index].numel() for index in signature.updates]
        return [next(results) if size else torch.empty(0) for size in sizes]

    return FunctionSession(signature, run, lambda: model.is_alive)


RUNNER = Runner("tosa-reference-model", _open, lambda found: found.format == reader.FORMAT)
