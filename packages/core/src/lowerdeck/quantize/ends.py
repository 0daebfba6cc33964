"""Lets a file with quantized inputs and outputs be called with the model's own float tensors."""

from collections.abc import Sequence
from typing import Any

from lowerdeck.backend import Session
from lowerdeck.ir import Port


class ConvertingSession:
    def __init__(self, session: Session, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._session = session
        self._inputs, self._outputs = (
            [port.type.quant if port.type else None for port in ports]
            for ports in (inputs, outputs)
        )

    @property
    def is_alive(self) -> bool:
        return self._session.is_alive

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        stored = [
            q.quantize(x.detach()) if q else x for q, x in zip(self._inputs, inputs, strict=True)
        ]
        before = [x.clone() if q else x for q, x in zip(self._inputs, stored, strict=True)]
        results = self._session.run(stored)
        for quant, given, old, new in zip(self._inputs, inputs, before, stored, strict=True):
            if quant and not old.equal(new):
                given.detach().copy_(quant.dequantize(new))
        return [q.dequantize(y) if q else y for q, y in zip(self._outputs, results, strict=True)]
