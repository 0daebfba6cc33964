"""Compares the imported graph with PyTorch at input sizes for which the trace proves nothing.

A compiled file accepts a dynamic size of 0 or 1 only if the two agree there. The same comparison
tests whether state of a dynamic shape is only a cache.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from lowerdeck.frontend.python_state.model_copy import ModelCopy
from lowerdeck.frontend.reference import Reference
from lowerdeck.frontend.symbolic.guards import guard_nodes, size_guard
from lowerdeck.frontend.symbolic.sizes import TRACED_MINIMUM
from lowerdeck.ir import Method, Port, State, Symbol, dims, ops, run_graph, run_node
from lowerdeck.ir.interpreter import bind_symbols

Sizes = Mapping[Symbol, int]
Fill = Callable[[torch.Tensor, torch.Generator], torch.Tensor]
"""Makes the data of an input from an example of the right shape."""
Start = Callable[[], contextlib.AbstractContextManager[Reference]]
"""Returns a context that yields the PyTorch reference, in its initial state."""

_THOROUGH_ARITHMETIC = 10**8
"""A graph with less arithmetic than this at its bounds is tried on more sizes and data."""
_SYMBOLS_IN_ALL_COMBINATIONS = 4
_LARGE_DATA = 1000.0
_TOLERANCE, _ROUNDED_TOLERANCE, _NOISE = 1e-3, 0.1, 1e-5


@dataclass
class SmallSizes:
    """The restrictions that keep a method from the sizes of 0 and 1 at which it is wrong."""

    lower_bounds: dict[str, int] = field(default_factory=dict)
    """The lower bound of each symbol, by name, where it differs from the one that export gave."""
    guards: list[str] = field(default_factory=list)
    """Guards against symbols being 1 together, where each may be 1 by itself."""
    notes: list[str] = field(default_factory=list)
    """A condition for the report on each axis that may not be 1 although its range allows it."""


class TorchComparison:
    """Compares one imported method with PyTorch, on inputs derived from the examples."""

    def __init__(self, method: Method, examples: Sequence[Any] | None, start: Start) -> None:
        self._method, self._start = method, start
        ports = method.inputs
        self._examples = examples or [_zeros_for(port) for port in ports]
        pairs = [(port.type, x) for port, x in zip(ports, self._examples, strict=True) if port.type]
        self._sizes = bind_symbols((type for type, _ in pairs), (x for _, x in pairs))
        self._is_cheap = sum(node.arithmetic for node in method.graph) < _THOROUGH_ARITHMETIC
        is_rounded = any(
            node.op is ops.fake_quantize or node.output.dtype in (torch.float16, torch.bfloat16)
            for node in method.graph
        )
        self._tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE

    def small_sizes(self, known_lower_bounds: Mapping[str, int]) -> SmallSizes:
        """Try each symbol at 1 and at 0, and then combinations of those that pass at 1.

        Sizes below `known_lower_bounds` are ruled out without being tried.
        """
        found, may_be_one = SmallSizes(), []
        for symbol in self._sizes:
            if symbol.low >= TRACED_MINIMUM:
                continue
            is_guarded = self._breaks_a_guard({symbol: 1})
            known_low = known_lower_bounds.get(symbol.name, 0)
            if is_guarded or known_low > 1 or not self._agrees_at({symbol: 1}):
                found.lower_bounds[symbol.name] = TRACED_MINIMUM
                port, axis, least = self._axis_of(symbol, TRACED_MINIMUM)
                if not is_guarded:
                    found.notes.append(f"{self._method.inputs[port].name}.shape[{axis}] >= {least}")
                continue
            may_be_one.append(symbol)
            if symbol.low == 0 and (known_low or not self._agrees_at({symbol: 0})):
                found.lower_bounds[symbol.name] = 1
        failed: list[set[Symbol]] = []
        for group in _groups(may_be_one):
            if not any(each <= set(group) for each in failed) and not self._agrees_at(
                dict.fromkeys(group, 1)
            ):
                failed.append(set(group))
                axes = (self._axis_of(symbol, 1) for symbol in group)
                found.guards.append(" or ".join(f"{size_guard(p, a)} > {n}" for p, a, n in axes))
        return found

    def is_a_cache(self, model_copy: ModelCopy) -> bool:
        """Return whether the state depends only on input sizes, and changes no later result."""
        try:
            with self._start() as reference:
                reference.run(self._inputs(self._sizes, _as_given))
                first = model_copy.snapshot()
                reference.run(self._inputs(self._sizes, _as_given))
                second = model_copy.snapshot()
            with self._start() as reference:
                reference.run(self._inputs(self._sizes, _random(1.0, keeps_integers=False)))
                other = model_copy.snapshot()
        except Exception:
            return False
        for snapshot in (second, other):
            if snapshot.descriptions != first.descriptions or not all(
                torch.equal(tensor, first.items[name])
                for name, tensor in snapshot.tensors().items()
            ):
                return False
        small = {symbol: max(symbol.low, TRACED_MINIMUM) for symbol in self._sizes}
        large = {symbol: min(symbol.high, 2 * size) for symbol, size in self._sizes.items()}
        orders = [(small, self._sizes, large), (large, small, self._sizes)]
        allowed = ([s for s in order if not self._breaks_a_guard(s)] for order in orders)
        return all(self._compare(order, _random(1.0)) for order in allowed)

    def _axis_of(self, symbol: Symbol, value: int) -> tuple[int, int, int]:
        """Return an input and an axis that have `symbol`, and that axis's size at `value`."""
        return next(
            (position, axis, dims.evaluate(size, {symbol: value}))
            for position, port in enumerate(self._method.inputs)
            for axis, size in enumerate(port.type.shape if port.type else ())
            if (linear := dims.as_linear(size)) and linear[0] == symbol
        )

    def _breaks_a_guard(self, changed: Sizes) -> bool:
        """Return whether a shape guard fails if these sizes replace those of the examples."""
        graph, sizes = self._method.graph, {**self._sizes, **changed}
        # A guard of only some phases also reads the phase number.
        values = {value: state.initial for value, state in graph.states.items()}
        try:
            for node in guard_nodes(graph):
                operands = [values[x] if x.data is None else x.data for x in node.inputs]
                values.update(zip(node.outputs, run_node(node, operands, sizes), strict=True))
        except (ops.CheckFailedError, ZeroDivisionError, RuntimeError):
            return True
        return False

    def _agrees_at(self, small: Sizes) -> bool:
        """Return whether PyTorch runs on some data at these sizes, and the graph always agrees."""
        sizes = {**self._sizes, **small}
        # A call's effect on the state shows only in later calls.
        calls = [sizes, sizes]
        if self._is_cheap:
            calls.append(dict(self._sizes))
        elif self._method.graph.states:
            calls.append(sizes | dict.fromkeys(small, TRACED_MINIMUM))
        verdicts = []
        for fill in (_random(1.0), _as_given, _random(_LARGE_DATA, keeps_integers=False)):
            verdicts.append(self._compare(calls, fill))
            if verdicts[-1] is False or (verdicts[-1] and not self._is_cheap):
                return verdicts[-1]
        if self._is_cheap and len(small) < len(sizes):
            largest = {symbol: symbol.high for symbol in sizes}
            least = {symbol: max(symbol.low, TRACED_MINIMUM) for symbol in sizes}
            for others in (largest | dict(small), least | dict(small)):
                if not self._breaks_a_guard(others):
                    verdicts.append(self._compare([others], _random(1.0)))
        return any(verdicts) and False not in verdicts

    def _compare(self, calls: Sequence[Sizes], fill: Fill) -> bool | None:
        """Return whether the results agree over some calls, or None if nothing can be compared.

        Nothing can be compared if PyTorch fails, or gives only NaNs.
        """
        state: dict[State, torch.Tensor] = {}
        is_informative = True
        with self._start() as reference:
            for sizes, previous in zip(calls, (None, *calls), strict=False):
                theirs, ours = self._inputs(sizes, fill), self._inputs(sizes, fill)
                try:
                    expected = [*reference.run(theirs), *theirs]
                except Exception:
                    return None
                try:
                    if state or sizes != previous:
                        actual = [*_run_method(self._method, ours, state), *ours]
                except Exception:
                    return False
                if len(actual) != len(expected) or not all(map(self._is_close, actual, expected)):
                    return False
                is_informative &= self._is_cheap or not any(map(_is_all_nan, expected))
        return True if is_informative or fill is _as_given else None

    def _is_close(self, actual: Any, expected: Any) -> bool:
        if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
            return type(actual) is type(expected) and bool(actual == expected)
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return False
        if not expected.is_floating_point() or not expected.numel():
            return torch.equal(actual, expected)
        scale = float(expected.nan_to_num(0, 0, 0).abs().median())
        allowed = self._tolerance * scale + _NOISE
        return torch.allclose(actual, expected, self._tolerance, allowed, equal_nan=True)

    def _inputs(self, sizes: Sizes, fill: Fill) -> list[Any]:
        """Return the examples, cut or repeated to these sizes, with their data chosen by `fill`."""
        generator, inputs = torch.Generator().manual_seed(sum(sizes.values())), []
        for port, x in zip(self._method.inputs, self._examples, strict=True):
            for axis, size in enumerate(port.type.shape if port.type else ()):
                if (length := dims.evaluate(size, sizes)) != x.shape[axis]:
                    x = x.index_select(axis, torch.arange(max(length, 0)) % x.shape[axis])
            inputs.append(fill(x, generator) if port.type else x)
        return inputs


def _as_given(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    return x.clone()


def _random(scale: float, keeps_integers: bool = True) -> Fill:
    """Return a `Fill` with random floats, as examples are often zeros that hide differences.

    Integers may be indices, so they are kept, or else changed only to 0 or 1.
    """

    def fill(x: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        if x.is_floating_point():
            return torch.empty_like(x).copy_(torch.randn(x.shape, generator=generator) * scale)
        if keeps_integers:
            return x.clone()
        return torch.zeros_like(x) if x.any() else torch.ones_like(x)

    return fill


def _is_all_nan(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.numel() > 0 and bool(x.isnan().all())


def _zeros_for(port: Port) -> Any:
    """Return an input of zeros for a port that has no example."""
    if not port.type:
        return port.literal
    symbols = {symbol for size in port.type.shape for symbol in dims.symbols(size)}
    sizes = {symbol: max(symbol.low, TRACED_MINIMUM) for symbol in symbols}
    return torch.zeros([dims.evaluate(n, sizes) for n in port.type.shape], dtype=port.type.dtype)


def _groups(symbols: Sequence[Symbol]) -> Iterator[tuple[Symbol, ...]]:
    """Yield the groups of symbols to test together. With many, only each pair and the full set."""
    for count in range(2, len(symbols) + 1):
        if len(symbols) <= _SYMBOLS_IN_ALL_COMBINATIONS or count in (2, len(symbols)):
            yield from itertools.combinations(symbols, count)


def _run_method(
    method: Method, inputs: Sequence[Any], state: dict[State, torch.Tensor]
) -> list[Any]:
    """Interpret a method on the caller's flat inputs, and return a result for each output port."""
    given = [(port, x) for port, x in zip(method.inputs, inputs, strict=True) if port.type]
    stored = [x.movedim(1, -1) if port.channels_last else x for port, x in given]
    tensors = iter(run_graph(method.graph, stored, state))
    sizes = bind_symbols((value.type for value in method.graph.inputs), stored)
    results: list[Any] = []
    for port in method.outputs:
        if port.type:
            tensor = next(tensors)
            results.append(tensor.movedim(-1, 1) if port.channels_last else tensor)
        elif isinstance(port.literal, dims.Expr):
            results.append(dims.evaluate(port.literal, sizes))
        else:
            results.append(port.literal)
    return results
