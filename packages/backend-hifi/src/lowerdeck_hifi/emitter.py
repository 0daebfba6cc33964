"""What lowerings write to. It keeps track of memory, so that results can reuse their operands'."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from lowerdeck.backend import Buffer, LoweringTable, align, plan_arena
from lowerdeck.ir import Graph, Node, Origin, Value, raw_bytes
from lowerdeck_hifi.calls import (
    ALIGNMENT,
    FIRST_CHECK_STATUS,
    Argument,
    Call,
    Constant,
    Pointer,
    Repeat,
    Scratch,
    all_calls,
)


@dataclass(frozen=True)
class Plan:
    """A model as calls. The arena holds the state, then all other tensors, then the scratch."""

    statements: Sequence[Call | Repeat]
    inputs: Sequence[Pointer]
    outputs: Sequence[Pointer]
    state: Sequence[tuple[Pointer, Constant]]
    """Each place, and its initial value."""
    activation_bytes: int
    check_messages: Sequence[str]
    """What the model's checks require, in the order of their statuses."""

    @property
    def calls(self) -> list[Call]:
        """As they are written. A failure returns a call's number, counted from 1."""
        return [call for call, _ in all_calls(self.statements)]

    @property
    def scratch_bytes(self) -> int:
        sizes = (call.scratch.size for call in self.calls if call.scratch)
        return align(max(sizes, default=0), ALIGNMENT)


class Emitter:
    def __init__(self, lowerings: LoweringTable) -> None:
        self._lowerings = lowerings
        self._statements: list[Call | Repeat] = []
        self._clock = 0
        self._origin = Origin()
        self._places: dict[Value, Pointer] = {}
        self._buffers: list[Buffer] = []
        self._margins: dict[Buffer, int] = {}
        self._check_statuses: dict[str, int] = {}
        self._constants: dict[tuple[torch.dtype, bytes], Constant] = {}
        # For each buffer, how many reads of the values in it are yet to come.
        self._unread: Counter[Buffer | Constant] = Counter()
        self._read_only: set[Buffer | Constant] = set()

    def at(self, value: Value) -> Pointer:
        if value not in self._places:
            assert value.data is not None
            self._places[value] = self.constant(value.data, value.name)
        return self._places[value]

    def constant(self, data: torch.Tensor, name: str = "") -> Pointer:
        key = data.dtype, bytes(raw_bytes(data))
        constant = self._constants.setdefault(key, Constant(name or self._origin.module, data))
        return Pointer(constant, data.dtype)

    def allocate(self, value: Value, is_persistent: bool = False) -> Pointer:
        """Fresh memory for a tensor of this value's type."""
        self._buffers.append(Buffer(value.type.max_bytes, self._clock, self._clock, is_persistent))
        return Pointer(self._buffers[-1], value.dtype)

    def bind(self, value: Value, place: Pointer, is_read_only: bool = False) -> Pointer:
        """Let some memory stand for a value."""
        self._places[value] = place.cast(value.dtype)
        self._unread[place.storage] += len(value.users)
        if is_read_only:
            self._read_only.add(place.storage)
        return self._places[value]

    def result(self, node: Node, over: Iterable[Value] = ()) -> Pointer:
        """Memory for a node's result: that of an operand in `over`, if nothing else needs it."""
        spent = next((x for x in over if self._is_spent(x, node)), None)
        return self.bind(node.output, self.at(spent) if spent else self.allocate(node.output))

    def with_margin(self, place: Pointer, size: int) -> Pointer:
        """The same data, with at least `size` bytes after it that a kernel may load and ignore."""
        storage = place.storage
        if isinstance(storage, Buffer):
            self._margins[storage] = max(size, self._margins.get(storage, 0))
        elif size:
            zeros = storage.data.new_zeros(math.ceil(size / storage.data.itemsize))
            padded = self.constant(torch.cat([storage.data.flatten(), zeros]), storage.name)
            return replace(place, storage=padded.storage)
        return place

    def call(
        self,
        function: str,
        *arguments: Argument,
        loops: Sequence[int] = (),
        scratch: Scratch | None = None,
        macs: int = 0,
        failure_status: int | None = None,
    ) -> None:
        call = Call(function, arguments, self._origin, tuple(loops), scratch, macs, failure_status)
        self._statements.append(call)
        self._keep_alive(call.pointers)
        self._clock += 1

    def check_status(self, message: str) -> int:
        """The status that a run returns if a check with this message fails."""
        next_status = FIRST_CHECK_STATUS - len(self._check_statuses)
        return self._check_statuses.setdefault(message, next_status)

    def copy(self, destination: Pointer, source: Pointer, size: int) -> Pointer:
        if size and destination != source:
            self.call("xa_nn_memmove_8_8", destination, source, size)
        return destination

    def copy_of(self, value: Value) -> Pointer:
        return self.copy(self.allocate(value), self.at(value), value.type.max_bytes)

    @contextmanager
    def repeating(self, count: int, outer: Sequence[Pointer]) -> Iterator[None]:
        """The calls made inside become a loop. `outer` is the memory that outlives one step."""
        start, origin = len(self._statements), self._origin
        yield
        body = [call for call, _ in all_calls(self._statements[start:])]
        self._statements[start:], self._origin = [Repeat(count, body)], origin
        self._keep_alive(outer)

    def lower(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._origin = node.origin
            self._lowerings.emit(self, node)
            self._unread.subtract(self.at(x).storage for x in set(node.inputs) if not x.is_constant)

    def plan(self, graph: Graph) -> Plan:
        """Lower a whole graph, and place its tensors."""
        inputs = [self.bind(x, self.allocate(x)) for x in graph.inputs]
        state = []
        for x, held in graph.states.items():
            place = self.bind(x, self.allocate(x, is_persistent=True), x not in graph.updates)
            initial = x.quant.quantize(held.initial) if x.quant else held.initial
            state.append((place, Constant(held.name, initial)))
        self.lower(graph)
        outputs = self._deliver(graph)
        end = plan_arena(self._buffers, ALIGNMENT)
        # A margin may lie in other tensors, so it costs memory only at the arena's end.
        reaches = [buffer.offset + buffer.size + margin for buffer, margin in self._margins.items()]
        size = align(max([end, *reaches]), ALIGNMENT)
        messages = list(self._check_statuses)
        return Plan(self._statements, inputs, outputs, state, max(size, ALIGNMENT), messages)

    def _deliver(self, graph: Graph) -> list[Pointer]:
        """Write the updates, once all that they would overwrite has been copied to safety."""
        targets = {self.at(x).storage for x in graph.updates}
        self._origin = Origin("output")
        outputs = [
            self.copy_of(y) if self.at(y).storage in targets or self._is_fixed(y) else self.at(y)
            for y in graph.outputs
        ]
        self._origin = Origin("update")
        sources = {
            x: self.copy_of(y)
            if self.at(y).storage in targets - {self.at(x).storage}
            else self.at(y)
            for x, y in graph.updates.items()
        }
        updated = [self.copy(self.at(x), source, x.type.max_bytes) for x, source in sources.items()]
        self._keep_alive([*outputs, *updated])
        return outputs

    def _is_fixed(self, value: Value) -> bool:
        storage = self.at(value).storage
        return isinstance(storage, Constant) or storage in self._read_only

    def _is_spent(self, x: Value, node: Node) -> bool:
        """Whether an operand is a whole buffer like the result, which no later call reads."""
        size, place = node.output.type.max_bytes, self.at(x)
        if self._is_fixed(x) or x.shape != node.output.shape:
            return False
        sharers = {other for other in node.inputs if self.at(other).storage is place.storage}
        return (
            isinstance(place.storage, Buffer)
            and place.storage.size == size
            and all((other.shape, other.type.max_bytes) == (x.shape, size) for other in sharers)
            and self._unread[place.storage] == len(sharers)
        )

    def _keep_alive(self, pointers: Iterable[Pointer]) -> None:
        for pointer in pointers:
            if isinstance(pointer.storage, Buffer):
                pointer.storage.last = self._clock
