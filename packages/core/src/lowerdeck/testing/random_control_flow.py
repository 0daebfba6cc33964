"""Seeded random graphs with nested branches and loops.

They are built in the IR, which is far quicker than exporting them. Their results are often their
own operands, swapped or repeated, since that is what a memory plan gets wrong. Only integers decide
the paths, so that quantization cannot change those.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import (
    Builder,
    Graph,
    Method,
    Module,
    Origin,
    Port,
    State,
    TensorType,
    Value,
    close,
    ops,
)

_SHAPE = (2, 4)
_MOST_DEPTH = 2
_LARGEST_COUNT = 3
_FLOATS, _COUNT = TensorType(torch.float32, _SHAPE), TensorType(torch.int32, ())


@dataclass(frozen=True)
class RandomControlFlow:
    """A method with state, whose inputs are two tensors, a sequence of them, and two counts."""

    seed: int

    @property
    def calls(self) -> list[list[torch.Tensor]]:
        """Calls in which each count takes every value, so that loops also run zero times."""
        generator = torch.Generator().manual_seed(self.seed)
        shapes = _SHAPE, _SHAPE, (self._length, *_SHAPE)
        return [
            [
                *(torch.rand(shape, generator=generator) * 2 - 1 for shape in shapes),
                *(torch.tensor(count, dtype=torch.int32) for count in counts),
            ]
            for counts in [(3, 1), (0, 3), (1, 0), (2, 2), (0, 0), (3, 3)]
        ]

    @property
    def _length(self) -> int:
        return (3, 18, 2, 35)[self.seed % 4]

    def module(self) -> Module:
        """Build the module. Each call gives a new one, because compiling edits it."""
        types = _FLOATS, _FLOATS, _FLOATS.with_shape((self._length, *_SHAPE)), _COUNT, _COUNT
        graph = Graph(Value(type, name=f"x{number}") for number, type in enumerate(types))
        first, second, sequence, *counts = graph.inputs
        state = Value(_FLOATS, name="state")
        graph.states[state] = State("state", torch.full(_SHAPE, 0.5))
        rng = random.Random(self.seed)
        scope = _Scope(rng, graph, [first, second, state], counts, [sequence], depth=0)
        for step in rng.sample([scope.branch, scope.while_loop, scope.scan], k=2):
            step()
            scope.compute()
        graph.set_results([*scope.floats[-4:], scope.sequences[-1]], {state: scope.pick()})
        graph.erase_unused()
        inputs = [Port(x.name, x.type) for x in graph.inputs]
        outputs = [Port(f"output_{number}", y.type) for number, y in enumerate(graph.outputs)]
        return Module({"forward": Method(graph, inputs, outputs)})


class _Scope:
    """A graph under construction, and the values that its next node may read."""

    def __init__(
        self,
        rng: random.Random,
        graph: Graph,
        floats: Sequence[Value],
        counts: Sequence[Value],
        sequences: Sequence[Value],
        depth: int,
    ) -> None:
        self._rng, self.graph, self.depth = rng, graph, depth
        self.floats, self._counts, self.sequences = list(floats), list(counts), list(sequences)

    def pick(self) -> Value:
        """Return a float tensor. Recent ones are likelier, which makes for deep chains."""
        return self.floats[max(self._rng.choices(range(len(self.floats)), k=2))]

    def compute(self) -> None:
        """Add a few operators that keep the values between -1 and 1."""
        b, x, y = self.builder("compute"), self.pick(), self.pick()
        weight = b.constant([[self._rng.uniform(-0.6, 0.6) for _ in range(4)] for _ in range(4)])
        row = b.constant([self._rng.randrange(2)])
        choices: list[Callable[[], Value]] = [
            lambda: b.tanh(b.add(b.linear(x, weight), y)),
            lambda: b.mul(b.sub(x, b.mul(y, 0.25)), 0.8),
            lambda: b.put(x, row, b.narrow(y, 0, 1, 1), axis=0),
        ]
        self.floats.append(self._rng.choice(choices)())

    def branch(self) -> None:
        b, count = self.builder("cond"), self._rng.choice(self._counts)
        limit, results = self._rng.randint(1, _LARGEST_COUNT), self._rng.randint(1, 3)
        predicate = b.less(count, limit)
        if_true, if_false = scopes = self._nested([]), self._nested([])
        if self._rng.random() < 0.3:
            inner = if_true.builder("check")
            inner.check(inner.less(count, limit), message="The wrong branch ran.")
        for scope in scopes:
            scope.graph.set_results([scope.pick() for _ in range(results)])
        operands = [predicate, *close(if_true.graph, if_false.graph)]
        self.floats += b.emit(ops.cond, operands, if_true=if_true.graph, if_false=if_false.graph)

    def while_loop(self) -> None:
        b, limit = self.builder("while_loop"), self._rng.choice(self._counts)
        initial = [b.less(0, limit), b.constant(0, torch.int32), *self._initial_values(1)]
        _, done, *carried = inputs = [Value(x.type) for x in initial]
        scope = self._nested(inputs, carried, [done])
        step = scope.builder("count")
        following = step.add(done, 1)
        scope.graph.set_results(
            [step.less(following, limit), following, *(scope.pick() for _ in carried)]
        )
        operands = [*initial, *close(scope.graph)]
        self.floats += b.emit(ops.while_loop, operands, body=scope.graph, carried=len(initial))[2:]

    def scan(self) -> None:
        b, initial = self.builder("scan"), self._initial_values(0)
        xs = self._rng.choices(self.sequences, k=self._rng.randint(1, 2))
        inputs = [Value(_FLOATS) for _ in (*initial, *xs)]
        scope = self._nested(inputs, inputs)
        count = len(initial)
        scope.graph.set_results([scope.pick() for _ in range(count + self._rng.randint(1, 2))])
        attrs = {"carried": count, "sequences": len(xs), "reverse": self._rng.random() < 0.4}
        operands = [*initial, *xs, *close(scope.graph)]
        results = b.emit(ops.scan, operands, body=scope.graph, **attrs)
        self.floats += [*results[:count], b.select(results[count], 0, 1)]
        self.sequences += results[count:]

    def _initial_values(self, least: int) -> list[Value]:
        return [self.pick() for _ in range(self._rng.randint(least, 3))]

    def _nested(
        self, inputs: Sequence[Value], floats: Sequence[Value] = (), counts: Sequence[Value] = ()
    ) -> "_Scope":
        """Return the scope of a new graph with some random steps, which may read outer values."""
        scope = _Scope(
            self._rng,
            Graph(inputs),
            [*self._rng.sample(self.floats, k=2), *floats],
            [*self._counts, *counts],
            self.sequences,
            self.depth + 1,
        )
        steps = [scope.compute] * 4
        if scope.depth < _MOST_DEPTH:
            steps += [scope.branch, scope.while_loop]
            # A scan in a loop would take the interpreter too long.
            steps += [] if inputs else [scope.scan]
        for step in self._rng.choices(steps, k=self._rng.randint(0, 3)):
            step()
        return scope

    def builder(self, operator: str) -> Builder:
        return Builder(self.graph, origin=Origin(operator))
