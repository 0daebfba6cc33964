"""Places the state of a `.pte` with several methods, and decides which method initializes it."""

from collections import Counter

import torch

from lowerdeck.backend import Buffer, plan_arena
from lowerdeck.ir import Graph, Module, State, TensorType, Value
from lowerdeck.pte.data import ALIGNMENT, OVERREAD_BYTES

SENTINEL = State("sentinel", torch.tensor([0x4C6F7765]))
"""A known value stored with the shared state, by which a method checks that it sees that memory."""


def used_states(graph: Graph) -> dict[State, Value]:
    """Return the states that a graph reads or writes, each with its value on entry."""
    changes = {x: new for x, new in graph.updates.items() if new is not x}
    in_results = {*graph.outputs, *changes, *changes.values()}
    return {
        state: x
        for x, state in graph.states.items()
        if x in in_results or any(user is not graph.end for user in x.users)
    }


class StateArena:
    """The state of a file with several methods, at the same offsets for all of them.

    The runtime writes initial values when it loads a method. Loading one late must reset nothing,
    so only the file's first method initializes a state that several methods hold. That method also
    writes the sentinel, and the others fail a call unless they find it.
    """

    def __init__(self, module: Module) -> None:
        self._held = {name: used_states(each.graph) for name, each in module.methods.items()}
        self.first_method = next(iter(module.methods))
        holders = Counter(state for states in self._held.values() for state in states)
        self.shared = [state for state, count in holders.items() if count > 1]
        self.types = {state: x.type for held in self._held.values() for state, x in held.items()}
        if self.shared:
            self.shared.append(SENTINEL)
            self.types[SENTINEL] = TensorType.of(SENTINEL.initial)
        self.buffers = {
            state: Buffer(type.max_bytes, 0, 0, is_persistent=True)
            for state, type in self.types.items()
        }
        self.size = plan_arena(self.buffers.values(), ALIGNMENT) + OVERREAD_BYTES

    def initialized_by(self, method: str) -> list[State]:
        """Return the states that get their initial values when the runtime loads `method`."""
        private = [state for state in self._held[method] if state not in self.shared]
        return private + self.shared if method == self.first_method else private

    def needs_sentinel(self, method: str) -> bool:
        """Return whether `method` holds a state that another method initializes."""
        holds_shared = any(state in self.shared for state in self._held[method])
        return holds_shared and method != self.first_method
