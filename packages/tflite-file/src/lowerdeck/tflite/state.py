"""Keeps a model's state in the format's variables, which all methods of a file share."""

from collections.abc import Collection

import torch

from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Graph, Module, State, TensorType
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.model import Operator, Tensor

_MOST_FILLED_AXES = 5


class Variables:
    """The variables of one file: one for each state that some method writes.

    State that no method writes is a constant.
    """

    def __init__(self, module: Module) -> None:
        self._types = {
            graph.states[x]: x.type
            for graph in module.graphs
            for x, new in graph.updates.items()
            if x in graph.states and new is not x and x.type.max_elements
        }
        self._names: dict[State, str] = {}
        for state in self._types:
            self._names[state] = unused_name(state.name, self._names.values())
        self._handles: dict[tuple[Emitter, State], Tensor] = {}
        self._initializer: int | None = None

    def read(self, out: Emitter, graph: Graph) -> None:
        """Bind a graph's state on entry. The file's first call sets the initial values."""
        if self._states_to_initialize(out):
            if self._initializer is None:
                self._initializer = self._emit_initializer(out.nested("initialize"))
            out.append(Operator("CALL_ONCE", [], [], {"subgraph": self._initializer}))
        for x, state in graph.states.items():
            if state not in self._types:
                out.bind(x, _constant(out, _stored(out, state, x.type), x.type))
            elif x.users:
                out.bind(x, out.apply("READ_VARIABLE", [self._handle(out, state)], x.type))

    def write(self, out: Emitter, graph: Graph) -> None:
        """Assign the state that a graph changes."""
        for x, new in graph.updates.items():
            if graph.states.get(x) in self._types and new is not x:
                self._assign(out, graph.states[x], out.tensor(new))

    def _states_to_initialize(self, out: Emitter) -> list[State]:
        """Return the states that need an assignment. Micro clears its variables by itself."""
        return [each for each in self._types if not out.runtime.is_micro or each.initial.any()]

    def _emit_initializer(self, out: Emitter) -> int:
        for state in self._states_to_initialize(out):
            type = self._types[state]
            data = _stored(out, state, type)
            first = data.flatten()[:1]
            if 0 < type.rank <= _MOST_FILLED_AXES and bool((data == first).all()):
                # A cache of zeros would otherwise take its whole size in the file.
                operands = [_constant(out, first, type), out.sizes.vector(type.shape)]
                self._assign(out, state, out.apply("BROADCAST_TO", operands, type))
            else:
                self._assign(out, state, _constant(out, data, type))
        return out.position

    def _assign(self, out: Emitter, state: State, new: Tensor) -> None:
        out.append(Operator("ASSIGN_VARIABLE", [self._handle(out, state), new], []))

    def _handle(self, out: Emitter, state: State) -> Tensor:
        if (out, state) not in self._handles:
            name = self._names[state]
            handle = Tensor(TensorType(torch.int32, ()), name, is_handle=True)
            out.append(Operator("VAR_HANDLE", [], [handle], {"container": "", "shared_name": name}))
            self._handles[out, state] = handle
        return self._handles[out, state]


def unused_name(name: str, taken: Collection[str]) -> str:
    """Return `name`, with as many underscores after it as make it differ from those `taken`."""
    while name in taken:
        name += "_"
    return name


def _stored(out: Emitter, state: State, type: TensorType) -> torch.Tensor:
    """Return a state's initial value in the type that the file stores."""
    data = type.quant.quantize(state.initial) if type.quant else state.initial
    stored = data.to(out.runtime.stored(type).dtype).reshape(type.max_shape)
    if data.dtype == torch.int64 and not stored.long().flatten().equal(data.flatten()):
        raise UnsupportedError(
            f"The state `{state.name}` starts beyond the range of int32, and {out.runtime.name} "
            "has no int64 arithmetic. Keep that number in the application."
        )
    return stored


def _constant(out: Emitter, data: torch.Tensor, type: TensorType) -> Tensor:
    return out.constant(data, quant=out.runtime.stored(type).quant)
