"""Decides which inputs, outputs and state are stored quantized, and converts them for callers."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.backend import Floats, Scheme, Session, Target
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.ir import Graph, Port, Value
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.selection import is_float32


def io_type(target: Target, scheme: Scheme, options: Quantize) -> torch.dtype | None:
    """Return the file's type for the model's float inputs and outputs, or None if it is float."""
    if options.io == "float":
        return None
    if options.io is None:
        return scheme.activations if scheme.policy.floats is Floats.NONE else None
    dtype: torch.dtype = getattr(torch, options.io)
    if not scheme.activations:
        raise LowerdeckError(
            f"Integer inputs and outputs need fixed scales, and `{scheme.name}` has none. Use a "
            "static scheme such as `int8`, or leave `io` out."
        )
    widths = {each.activations.itemsize for each in target.schemes if each.activations}
    if dtype.itemsize not in widths:
        raise UnsupportedError(
            f"The target {target.name} has no {options.io} tensors to use for `io`."
        )
    return dtype


def quantized_boundary(
    graph: Graph, scheme: Scheme, io: torch.dtype | None
) -> dict[Value, torch.dtype]:
    """Return the type of each input, output and state of a graph that is stored quantized."""
    types: dict[Value, torch.dtype] = {}
    if scheme.activations and scheme.policy.floats is not Floats.NATIVE:
        types |= dict.fromkeys(graph.states, scheme.activations)
    if io:
        types |= dict.fromkeys((*graph.inputs, *graph.outputs), io)
    return {value: dtype for value, dtype in types.items() if is_float32(value)}


def to_file(port: Port, x: Any) -> Any:
    """Convert one of the model's inputs to the type that the file takes."""
    if port.type and port.type.quant:
        return port.type.quant.quantize(x.detach())
    return x.detach().float() if port.model_dtype else x


def _from_file(port: Port, y: Any) -> Any:
    if port.type and port.type.quant:
        y = port.type.quant.dequantize(y)
    return y.to(port.model_dtype) if port.model_dtype else y


class ConvertingSession:
    """Lets a file with quantized inputs and outputs be called with the model's float tensors."""

    def __init__(self, session: Session, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._session, self._inputs, self._outputs = session, inputs, outputs

    @property
    def is_alive(self) -> bool:
        return self._session.is_alive

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        stored = [to_file(port, x) for port, x in zip(self._inputs, inputs, strict=True)]
        converted = [
            (port, given, x, x.clone())
            for port, given, x in zip(self._inputs, inputs, stored, strict=True)
            if x is not given
        ]
        results = self._session.run(stored)
        for port, given, new, old in converted:
            if not old.equal(new):
                # The model wrote to this input, and the caller's tensor must show that.
                given.detach().copy_(_from_file(port, new))
        return [_from_file(port, y) for port, y in zip(self._outputs, results, strict=True)]
