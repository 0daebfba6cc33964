"""Runs a `.tosa` file with the model's own inputs, outputs and state."""

from pathlib import Path

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import FunctionSession, Runner, Session
from lowerdeck.ir import Port
from lowerdeck_tosa import checks, reader, schema
from lowerdeck_tosa.reference_model import ReferenceModel


def _narrowed(port: Port, x: torch.Tensor) -> torch.Tensor:
    if port.type and port.type.max_elements == 2 * x.numel():
        # A copy, since `contiguous` leaves an axis of size 1 any stride, which `view` refuses.
        return x.reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.int32)
    stored = x.to(schema.DTYPES[schema.TYPES[x.dtype]])
    if x.dtype == torch.int64 and len(misfits := x[stored != x]):
        raise LowerdeckError(
            f"`{port.name}` holds {misfits[0]}, but TOSA has no int64: the file takes it as int32."
        )
    return stored


def _widened(stored: torch.Tensor, size: int) -> torch.Tensor:
    """An int64 state that the file gives as pairs of int32s, or any other result as it is."""
    return stored.view(torch.int64) if stored.numel() == 2 * size else stored


def _open(path: Path) -> Session:
    data, contents = reader.load(path)
    model, signature = ReferenceModel(data), contents.signature

    def run(operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """The file leaves out empty tensors."""
        outputs = model.run(
            list(map(_narrowed, contents.inputs, (x for x in operands if x.numel())))
        )
        if contents.checks:
            checks.raise_if_failed(contents.checks, outputs.pop())
        results = iter(outputs)
        sizes = [port.type.max_elements for port in signature.outputs if port.type]
        sizes += [operands[index].numel() for index in signature.updates]
        return [_widened(next(results), size) if size else torch.empty(0) for size in sizes]

    return FunctionSession(signature, run, lambda: model.is_alive)


RUNNER = Runner("tosa-reference-model", _open, lambda found: found.format == reader.FORMAT)
