"""Computes dynamic sizes at run time, from the shapes of a subgraph's inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Dim, Symbol, TensorType, dims
from lowerdeck.tflite import schema
from lowerdeck.tflite.model import Tensor

if TYPE_CHECKING:
    from lowerdeck.tflite.emitter import Emitter

_FUNCTIONS = {"floordiv": "FLOOR_DIV", "min": "MINIMUM", "max": "MAXIMUM"}
_INFERRED = -1


def _vector_type(length: int) -> TensorType:
    return TensorType(torch.int32, (length,))


class Sizes:
    """The int32 tensors that hold the sizes of one subgraph. Each is computed once."""

    def __init__(self, out: Emitter) -> None:
        self._out = out
        self._symbols: dict[Symbol, None] = {}
        """The symbols that the method's inputs give, which every nested subgraph is passed."""

    def of(self, size: Dim) -> Tensor:
        """Return a vector of one element that holds a size."""
        if isinstance(size, int):
            return self._out.constant([size])
        return self._out.once(
            size, lambda: self._combined("ADD", [self._term(*each) for each in size.terms])
        )

    def vector(self, sizes: Sequence[Dim]) -> Tensor:
        """Return a vector that holds several sizes."""
        if all(isinstance(size, int) for size in sizes):
            return self._out.constant(list(sizes))
        if len(sizes) == 1:
            return self.of(sizes[0])
        parts, type = list(map(self.of, sizes)), _vector_type(len(sizes))
        return self._out.once(
            tuple(sizes), lambda: self._out.apply("CONCATENATION", parts, type, axis=0)
        )

    def for_reshape(self, shape: Sequence[Dim]) -> Tensor:
        """Return the shape operand of a RESHAPE, which is a constant if at most one size varies."""
        if sum(not isinstance(size, int) for size in shape) == 1 and 0 not in shape:
            shape = [size if isinstance(size, int) else _INFERRED for size in shape]
        return self.vector(shape)

    def of_symbols(self) -> list[Tensor]:
        """Return the value of each symbol, as the last operands of a call of a subgraph."""
        return [self.of(dims.of(symbol)) for symbol in self._symbols]

    def inherit(self, caller: Sizes) -> None:
        """Add the last inputs of a nested subgraph, which take its caller's `of_symbols`."""
        self._symbols = caller._symbols
        for symbol in self._symbols:
            self._out.once(symbol, lambda: self._out.add_input(_vector_type(1)))

    def require_input_shapes(self) -> None:
        """Check each input that has a dynamic shape, since the runtime accepts any size for it."""
        out = self._out
        for x in out.subgraph.inputs:
            conditions = []
            for axis, size in enumerate(x.type.shape):
                if isinstance(size, int):
                    continue
                if (expected := self.of(size)) is not (actual := self._actual(x, axis)):
                    conditions.append(out.elementwise("EQUAL", actual, expected))
                for symbol in dict.fromkeys(dims.symbols(size)):
                    if symbol not in self._symbols:
                        self._symbols[symbol] = None
                        value = self.of(dims.of(symbol))
                        conditions.append(out.elementwise("LESS_EQUAL", symbol.low, value))
                        conditions.append(out.elementwise("LESS_EQUAL", value, symbol.high))
            if conditions:
                message = f"The input `{x.name}` must have the shape of {x.type.with_ranges()}."
                out.require(message, *conditions)

    def _combined(self, name: str, operands: Sequence[Tensor]) -> Tensor:
        return functools.reduce(functools.partial(self._out.elementwise, name), operands)

    def _term(self, atoms: Sequence[Symbol | dims.Call], coefficient: int) -> Tensor:
        factors = list(map(self._atom, atoms))
        if coefficient != 1 or not factors:
            factors.append(self.of(coefficient))
        return self._combined("MUL", factors)

    def _atom(self, atom: Symbol | dims.Call) -> Tensor:
        if isinstance(atom, Symbol):
            return self._out.once(atom, lambda: self._symbol(atom))
        operands = [self.of(atom.left), self.of(atom.right)]
        return self._out.once(atom, lambda: self._combined(_FUNCTIONS[atom.function], operands))

    def _symbol(self, symbol: Symbol) -> Tensor:
        """Read a symbol from the first input axis whose size determines it."""
        for x in self._out.subgraph.inputs:
            for axis, size in enumerate(x.type.shape):
                if (linear := dims.as_linear(size)) and linear[0] == symbol:
                    _, scale, offset = linear
                    value = self._actual(x, axis)
                    value = self._out.elementwise("SUB", value, offset) if offset else value
                    return value if scale == 1 else self._out.elementwise("FLOOR_DIV", value, scale)
        raise UnsupportedError(
            f"A .tflite reads each dynamic size from an input's shape, and no input gives "
            f"{symbol}. Compile without `dynamic_shapes`."
        )

    def _actual(self, x: Tensor, axis: int) -> Tensor:
        """Return the size that one axis of an input has in this call."""
        out, type = self._out, _vector_type(x.type.rank)
        code = schema.TYPES[torch.int32]
        shape = out.once(x, lambda: out.apply("SHAPE", [x], type, output_type=code))
        return out.once((x, axis), lambda: out.slice(shape, [axis], [1]))
