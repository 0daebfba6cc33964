"""Tracks whether a key-value cache holds infinity or NaN, without reading all of it.

In PyTorch such a number reaches attention's result even from a masked position. So attention may
skip the masked positions only while no such number has ever been written.
"""

import functools
from collections.abc import Iterable

import torch

from lowerdeck.ir import Builder, Graph, Module, Node, State, TensorType, Value, ops
from lowerdeck_xnnpack.operators import nan_indicator


def writes_to(cache: Value) -> tuple[Value, list[Node]]:
    """Return the value that a chain of `put` nodes started from, and those nodes."""
    puts = []
    while put := cache.made_by(ops.put):
        puts.append(put)
        cache = put.inputs[0]
    return cache, puts


class CacheGuard:
    """A one-element state that becomes NaN, and stays so, once a cache gets infinity or NaN."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._flag = State("filled_cache.non_finite", torch.zeros(1))
        self._caches: set[State] = set()

    def can_guard(self, graph: Graph, cache: Value) -> bool:
        """Return whether the cache is state that is written whole positions at a time.

        An input cannot be guarded, since the caller may change it.
        """
        source, puts = writes_to(cache)
        return source in graph.states and all(put.attrs.axis == cache.rank - 2 for put in puts)

    def watch(self, graph: Graph, cache: Value) -> list[Value]:
        """Start to guard a cache, and return the indices at which this call has written it."""
        source, puts = writes_to(cache)
        self._caches.add(graph.states[source])
        return [put.inputs[1] for put in puts]

    def positions_to_read(
        self, b: Builder, indices: Iterable[Value], positions: int
    ) -> list[Value]:
        """Return lower bounds on the positions to read, so that no infinity or NaN is skipped."""
        counts = [b.mul(b.apply(nan_indicator, self._flag_in(b.graph)), float(positions))]
        # The flag does not cover this call's writes yet, so every position written now is read.
        for each in indices:
            written = b.cast(each, torch.float32)
            wrapped = b.sub(written, b.mul(b.clamp(written, -1.0, 0.0), float(positions)))
            counts.append(b.add(wrapped, 1.0))
        return counts

    def record_writes(self) -> None:
        """Make every method that writes a guarded cache update the flag."""
        if not all(cache.initial.isfinite().all() for cache in self._caches):
            self._flag.initial.fill_(torch.nan)
        for graph in self._module.graphs:
            written = []
            for target, update in graph.updates.items():
                if graph.states.get(target) in self._caches:
                    source, puts = writes_to(update)
                    written += [put.inputs[2] for put in puts] if source is target else [update]
            if written:
                b, flag = Builder(graph), self._flag_in(graph)
                # Adding up the writes of one shape frees each early, and leaves a short mean.
                sums = [
                    functools.reduce(b.add, (x for x in written if x.shape == shape))
                    for shape in dict.fromkeys(x.shape for x in written)
                ]
                numbers = b.concat(*map(b.flatten, sums), axis=0)
                # Zero times the mean is NaN if any number is not finite.
                update = b.add(flag, b.mul(b.mean(numbers, axes=[0]), 0.0))
                graph.set_results(graph.outputs, graph.updates | {flag: update})

    def _flag_in(self, graph: Graph) -> Value:
        if self._flag not in graph.states.values():
            graph.states[Value(TensorType.of(self._flag.initial), name=self._flag.name)] = (
                self._flag
            )
        return next(value for value, state in graph.states.items() if state is self._flag)
