"""Gives values to the sizes that export leaves open because a tensor's values decide them.

Export names such a size by a new symbol, and says nothing about how to compute it. Either it is a
number that the model computed, as by `.item()`, or a converter computes it, as for a mask.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch

from lowerdeck.frontend.symbolic.messages import located
from lowerdeck.ir import Builder, Dim, Shape, Symbol, Value, dims, ops
from lowerdeck.ir.dims import UNBOUNDED

_serial_numbers = itertools.count()


def unique_name(stem: str) -> str:
    """Return a name that no other size has, since the programs of several phases share a graph."""
    return f"{stem}_{next(_serial_numbers)}"


def size_from(b: Builder, number: Value, most: Dim = UNBOUNDED) -> Dim:
    """Return the size that an integer tensor of one element holds, which is from 0 to `most`."""
    if number.data is not None:
        return int(number.data)
    if not dims.upper(most):
        return 0
    symbol = Symbol(unique_name("size"), 0, dims.upper(most), from_data=True)
    _define(b, symbol, number)
    return dims.of(symbol)


def _define(b: Builder, symbol: Symbol, number: Value) -> None:
    limits = [f"at least {symbol.low}"] * (symbol.low > -UNBOUNDED)
    limits += [f"at most {symbol.high}"] * (symbol.high < UNBOUNDED)
    problem = f"A size that depends on the data must be {' and '.join(limits) or 'smaller'}"
    scalar = b.reshape(b.cast(number, torch.int64), ())
    b.emit(ops.define_size, [scalar], symbol=symbol, message=located(problem, b.origin))


def require_equal_sizes(b: Builder, left: Dim, right: Dim, problem: str) -> None:
    """Fail the call with `problem`, and the model's source line, unless two sizes are equal."""
    if left != right:
        are_equal = b.equal(b.tensor(left, torch.int64), b.tensor(right, torch.int64))
        b.check(are_equal, message=located(problem, b.origin))


def require_not_empty(b: Builder, size: Dim, problem: str) -> None:
    """Fail the call with `problem` if a size that depends on data is zero."""
    if dims.depends_on_data(size) and dims.lower(size) < 1:
        b.check(b.less(0, b.tensor(size, torch.int64)), message=located(problem, b.origin))


class ExportedSizes:
    """Tracks which of export's symbols for sizes from data have been defined in the graph."""

    def __init__(self) -> None:
        self._defined: set[Symbol] = set()
        self._numbers: dict[Symbol, Callable[[Builder], Value]] = {}

    def is_defined(self, size: Dim) -> bool:
        """Return whether every symbol of a size has a value at this point of the graph."""
        return not self._undefined(size)

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Enclose the import of a branch or a loop's body, whose definitions hold only inside."""
        outer = set(self._defined), dict(self._numbers)
        yield
        self._defined, self._numbers = outer

    def offer(self, size: Dim, read: Callable[[Builder], Value]) -> None:
        """Note how to compute a number of the model, in case a later shape depends on it."""
        if (symbol := dims.as_symbol(size)) and symbol.from_data:
            self._numbers.setdefault(symbol, read)

    def define_offered(self, b: Builder, shapes: Iterable[Shape]) -> None:
        """Define each symbol in `shapes` that stands for a number which the model has computed."""
        for size in itertools.chain.from_iterable(shapes):
            for symbol in self._undefined(size):
                if symbol in self._numbers and symbol not in self._defined:
                    _define(b, symbol, self._numbers[symbol](b))
                    self._defined.add(symbol)

    def reconcile(self, b: Builder, computed: Shape, exported: Shape) -> None:
        """Make the shape that export gave a result equal the shape that its converter computed.

        A new symbol of export's is defined as the computed size. Any other size is one that export
        deduced from an assertion or assumed, and is checked.
        """
        for ours, theirs in zip(computed, exported, strict=True):
            if ours == theirs or not (dims.depends_on_data(ours) or dims.depends_on_data(theirs)):
                continue
            linear = dims.as_linear(theirs)
            if linear and not self.is_defined(theirs):
                symbol, scale, offset = linear
                _define(b, symbol, b.tensor((ours - offset) // scale, torch.int64))
                self._defined.add(symbol)
                if scale == 1:
                    continue
            problem = "A size that depends on the data differs from the one that the model requires"
            require_equal_sizes(b, ours, theirs, problem)

    def _undefined(self, size: Dim) -> list[Symbol]:
        return [s for s in dims.symbols(size) if s.from_data and s not in self._defined]
