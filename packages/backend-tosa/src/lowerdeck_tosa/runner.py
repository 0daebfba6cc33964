"""Runs a `.tosa` file with the model's own inputs, outputs and state."""

from pathlib import Path

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import FunctionSession, Runner, Session
from lowerdeck.ir import Port
from lowerdeck_tosa import checks, reader, schema
from lowerdeck_tosa.reference_model import ReferenceModel


def _to_file_type(port: Port, x: torch.Tensor) -> torch.Tensor:
    if port.type and port.type.max_elements == 2 * x.numel():
        # Copy, since `contiguous` may leave an axis of size 1 with a stride that `view` refuses.
        return x.reshape(-1, 1).clone(memory_format=torch.contiguous_format).view(torch.int32)
    stored = x.to(schema.DTYPES[schema.TYPES[x.dtype]])
    if x.dtype == torch.int64 and len(misfits := x[stored != x]):
        raise LowerdeckError(
            f"`{port.name}` holds {misfits[0]}, but TOSA has no int64: the file takes it as int32."
        )
    return stored


def _from_file_type(stored: torch.Tensor, size: int) -> torch.Tensor:
    """Convert a result to int64 if the file gives it as pairs of int32s."""
    return stored.view(torch.int64) if stored.numel() == 2 * size else stored


def _open(path: Path) -> Session:
    data, contents = reader.load(path)
    model, signature = ReferenceModel(data), contents.signature

    def run(operands: list[torch.Tensor]) -> list[torch.Tensor]:
        """Run the file, which has no input or output for an empty tensor."""
        outputs = model.run(
            list(map(_to_file_type, contents.inputs, (x for x in operands if x.numel())))
        )
        if contents.checks:
            checks.raise_if_failed(contents.checks, outputs.pop())
        results = iter(outputs)
        sizes = [port.type.max_elements for port in signature.outputs if port.type]
        sizes += [operands[index].numel() for index in signature.updates]
        return [_from_file_type(next(results), size) if size else torch.empty(0) for size in sizes]

    return FunctionSession(signature, run, lambda: model.is_alive)


RUNNER = Runner("tosa-reference-model", _open, lambda found: found.format == reader.FORMAT)
