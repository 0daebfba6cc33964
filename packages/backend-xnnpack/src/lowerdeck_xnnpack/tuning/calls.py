"""The calls on which a model is timed: its examples, and smaller and larger inputs like them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.ir import Method, Module, Port, Symbol, TensorType, dims

_MOST_GROWTH = 4
"""A dynamic size is timed at up to this multiple of its example's, to keep the calls short."""


@dataclass(frozen=True)
class Call:
    """One call of a method, with flat inputs of the types that the file takes."""

    method: str
    inputs: Sequence[Any]
    is_example: bool = True
    """Whether tuning should speed this call up. Any other call only must not slow down."""


def calls_of(module: Module, examples: Mapping[str, Sequence[Any]]) -> list[Call]:
    """Return a call of each method, and two more for each that has dynamic shapes."""
    calls = []
    for name, method in module.methods.items():
        given = examples.get(name) or [_made_up(port.type) for port in method.inputs]
        inputs = [_as_stored(port, x) for port, x in zip(method.inputs, given, strict=True)]
        calls.append(Call(name, inputs))
        calls += [Call(name, each, is_example=False) for each in _resized(method, inputs)]
    return calls


def _made_up(type: TensorType | None) -> torch.Tensor | None:
    if type is None:
        return None
    if not type.real.dtype.is_floating_point:
        return torch.zeros(type.max_shape, dtype=type.dtype)
    return torch.randn(type.max_shape, generator=torch.Generator().manual_seed(0))


def _as_stored(port: Port, x: Any) -> Any:
    if port.type is None:
        return x
    if port.type.quant and x.is_floating_point():
        return port.type.quant.quantize(x.detach().float())
    return x.detach().to(port.type.dtype)


def _resized(method: Method, inputs: Sequence[Any]) -> Iterator[list[Any]]:
    """Yield the inputs cut down to their least sizes, and repeated up to larger ones."""
    pairs = list(zip(method.inputs, inputs, strict=True))
    axes = [
        each
        for port, x in pairs
        if port.type
        for each in zip(port.type.shape, x.shape, strict=True)
    ]
    symbols = {symbol for size, _ in axes for symbol in dims.symbols(size)}
    given = {s: n for s in symbols for size, n in axes if size == dims.of(s)}
    if given.keys() != symbols or not all(n for _, n in axes):
        return
    least = {symbol: max(symbol.low, 1) for symbol in symbols}
    larger = {symbol: min(symbol.high, _MOST_GROWTH * given[symbol]) for symbol in symbols}
    for sizes in (least, larger):
        if sizes != given:
            yield [_with_sizes(x, port.type, sizes) if port.type else x for port, x in pairs]


def _with_sizes(x: torch.Tensor, type: TensorType, sizes: Mapping[Symbol, int]) -> torch.Tensor:
    for axis, size in enumerate(type.shape):
        x = x.index_select(axis, torch.arange(dims.evaluate(size, sizes)) % x.shape[axis])
    return x
