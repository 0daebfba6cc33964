"""Collects the calls that lowerings make, and places their tensors in one arena."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
import xxhash

from lowerdeck import UnsupportedError
from lowerdeck.backend import Buffer, LoweringTable, Region, align, in_safe_order, plan_arena
from lowerdeck.c_folder.plan import (
    FIRST_CHECK_STATUS,
    Argument,
    Call,
    Constant,
    If,
    Plan,
    Pointer,
    Repeat,
    Scratch,
    Statement,
    While,
    calls_with_steps,
)
from lowerdeck.c_folder.types import check_io_types
from lowerdeck.ir import Graph, Method, Node, Origin, Value, raw_bytes

_LARGEST_ARENA = 2**31 - 1
"""The emitted C counts bytes in `int`."""


class Emitter:
    """The object that a backend's lowerings write calls to. One emitter plans one method.

    It tracks which buffers are still needed, so that a result can overwrite an operand.
    `alignment` is in bytes. `copy_function(destination, source, bytes)` is the C function that
    copies memory, which may overlap, and returns 0. The default calls `memmove`.
    """

    def __init__(
        self, lowerings: LoweringTable, alignment: int = 16, copy_function: str = "COPY"
    ) -> None:
        self._lowerings, self._alignment, self._copy_function = lowerings, alignment, copy_function
        self._statements: list[Statement] = []
        # The number of calls so far. Buffers' lifetimes are measured in it.
        self._clock = 0
        self._origin = Origin()
        self._addresses: dict[Value, Pointer] = {}
        self._buffers: list[Buffer] = []
        self._margins: dict[Buffer, int] = {}
        self._check_statuses: dict[str, int] = {}
        self._constants: dict[tuple[torch.dtype, bytes, str], Constant] = {}
        # For each buffer, how many reads of the values in it are yet to come.
        self._unread: Counter[Buffer | Constant] = Counter()
        self._read_only: set[Buffer | Constant] = set()
        self._kernels_of: dict[Node, list[str]] = {}
        self._updated: set[Buffer | Constant] = set()
        # The buffers that a nested graph reads or writes, and that more than one path may need.
        self._pinned: set[Buffer | Constant] = set()

    def plan(self, method: Method) -> Plan:
        """Lower every node of a method, and give each of its tensors an offset in the arena."""
        check_io_types(method)
        graph = method.graph
        inputs = [self.bind(x, self.allocate(x)) for x in graph.inputs]
        state = []
        for x, held in graph.states.items():
            address = self.bind(x, self.allocate(x, is_persistent=True), x not in graph.updates)
            initial = x.quant.quantize(held.initial) if x.quant else held.initial
            state.append((address, Constant(held.name, initial)))
        self._updated = {self.at(x).storage for x in graph.updates}
        self.lower(graph)
        outputs = self._write_outputs_and_updates(graph)
        size, messages = self._place_buffers(), list(self._check_statuses)
        plan = Plan(
            self._statements,
            inputs,
            outputs,
            state,
            size,
            self._alignment,
            messages,
            self._buffers,
            self._kernels_of,
        )
        if plan.arena_bytes > _LARGEST_ARENA:
            raise UnsupportedError(
                f"The activations take {size} bytes, and an arena holds 2 GB at most. "
                "Compile for smaller inputs."
            )
        return plan

    def lower(self, nodes: Iterable[Node]) -> None:
        """Run the lowering of each node of a method's graph, or of a nested one."""
        for node in nodes:
            self._origin, start = node.origin, len(self._statements)
            self._lowerings.emit(self, node)
            calls = calls_with_steps(self._statements[start:])
            self._kernels_of[node] = [] if node.subgraphs else [call.function for call, _ in calls]
            self._unread.subtract(self.at(x).storage for x in set(node.inputs) if not x.is_constant)

    def at(self, value: Value) -> Pointer:
        """Return the address of a value that is a constant, or is already computed."""
        if value not in self._addresses:
            assert value.data is not None
            self._addresses[value] = self.constant(value.data, value.name)
        return self._addresses[value]

    def constant(self, data: torch.Tensor, name: str = "", section: str = "") -> Pointer:
        """Store a tensor with the model, in the linker section `section` if one is named.

        Tensors with the same type, bytes and section are stored once.
        """
        new = Constant(name or self._origin.module, data, section)
        # A hash stands for the bytes, since a key that held them would be a copy of every weight.
        key = data.dtype, xxhash.xxh3_128_digest(raw_bytes(data)), section
        stored = self._constants.setdefault(key, new)
        return Pointer(stored, data.dtype)

    def allocate(self, value: Value, is_persistent: bool = False) -> Pointer:
        """Return a new buffer for a tensor of this value's type.

        It lives until the last call that points into it, or from run to run if it is persistent.
        """
        size, now = value.type.max_bytes, self._clock
        self._buffers.append(Buffer(size, now, now, is_persistent, value=value))
        return Pointer(self._buffers[-1], value.dtype)

    def bind(self, value: Value, address: Pointer, is_read_only: bool = False) -> Pointer:
        """Record that a value lies at an address. No result overwrites a read-only one."""
        self._addresses[value] = address.cast(value.dtype)
        self._unread[address.storage] += len(value.users)
        if is_read_only:
            self._read_only.add(address.storage)
        return self._addresses[value]

    def result(self, node: Node, over: Iterable[Value] = ()) -> Pointer:
        """Give a node's result an address, and return it.

        That is the address of an operand in `over` which nothing reads later, or else a new buffer.
        """
        operand = next((x for x in over if self._may_overwrite(x, node)), None)
        return self.bind(node.output, self.at(operand) if operand else self.allocate(node.output))

    def with_margin(self, address: Pointer, size: int) -> Pointer:
        """Return the same data with `size` readable bytes after it, for a kernel that overreads."""
        storage = address.storage
        if isinstance(storage, Buffer):
            self._margins[storage] = max(size, self._margins.get(storage, 0))
        elif size:
            zeros = storage.data.new_zeros(math.ceil(size / storage.data.itemsize))
            data = torch.cat([storage.data.flatten(), zeros])
            padded = self.constant(data, storage.name, storage.section)
            return replace(address, storage=padded.storage)
        return address

    def call(
        self,
        function: str,
        *arguments: Argument,
        loops: Sequence[int] = (),
        scratch: Scratch | None = None,
        macs: int = 0,
        failure_status: int | None = None,
    ) -> None:
        """Append a call of a C function. `Call` explains the keywords."""
        call = Call(function, arguments, self._origin, tuple(loops), scratch, macs, failure_status)
        self._statements.append(call)
        self._keep_alive(call.pointers)
        self._clock += 1

    def check_status(self, message: str) -> int:
        """Return the `failure_status` for a call that checks an assertion with this message."""
        next_status = FIRST_CHECK_STATUS - len(self._check_statuses)
        return self._check_statuses.setdefault(message, next_status)

    def copy(self, destination: Pointer, source: Pointer, size: int) -> Pointer:
        """Append a copy of `size` bytes unless the addresses are equal. Return the destination."""
        if size and destination != source:
            self.call(self._copy_function, destination, source, size)
        return destination

    def copy_of(self, value: Value) -> Pointer:
        """Copy a value into a new buffer, and return that buffer."""
        return self.copy(self.allocate(value), self.at(value), value.type.max_bytes)

    @contextmanager
    def repeating(self, count: int, outer: Sequence[Pointer] = ()) -> Iterator[None]:
        """Put the calls that the block makes in a loop of `count` steps.

        Earlier memory that they point into stays intact until the last step, and so does `outer`.
        """
        with self._loop_body() as body:
            yield
        self._statements.append(Repeat(count, body))
        self._keep_alive(outer)

    @contextmanager
    def repeating_while(self, condition: Pointer) -> Iterator[None]:
        """Repeat the calls that the block makes for as long as a boolean is true."""
        with self._loop_body() as body:
            self._test(condition)
            yield
        self._statements.append(While(condition, body))

    def branch(
        self, condition: Pointer, if_true: Callable[[], None], if_false: Callable[[], None]
    ) -> None:
        """Append the calls that two functions make, as the two sides of an `if` on a boolean."""
        self._test(condition)
        with self._block() as first:
            if_true()
        with self._block() as second:
            if_false()
        self._statements.append(If(condition, first, second))

    def is_last_read(self, x: Value, node: Node) -> bool:
        """Return whether a node may overwrite one of its operands, which it alone still reads."""
        storage = self.at(x).storage
        return (
            isinstance(storage, Buffer)
            and storage.size == x.type.max_bytes
            and storage not in self._read_only
            and self._unread[storage] == node.inputs.count(x) == 1
        )

    def run_nested(
        self,
        graph: Graph,
        inputs: Sequence[Pointer],
        outputs: Sequence[Pointer],
        writable: Sequence[Pointer],
    ) -> None:
        """Lower a nested graph that reads `inputs`, and leave its results at `outputs`.

        Of the inputs, only the `writable` ones may be overwritten, or be outputs too.
        """
        origin, free = self._origin, {each.storage for each in writable}
        unread = {each.storage: self._unread[each.storage] for each in inputs}
        self._pinned.update(unread)
        for storage in unread:
            self._unread[storage] = int(storage not in free)
        for value, address in zip(graph.inputs, inputs, strict=True):
            self.bind(value, address)
        self.lower(graph)
        self._origin = origin
        pairs = zip(graph.outputs, outputs, strict=True)
        copies = [((self.at(y), y), (to, y)) for y, to in pairs if self.at(y) != to.cast(y.dtype)]
        for (source, y), (destination, _) in in_safe_order(
            copies,
            lambda one, other: one[0].storage is other[0].storage,
            lambda source: (self.copy_of(source[1]), source[1]),
        ):
            self.copy(destination, source, y.type.max_bytes)
        for storage, count in unread.items():
            self._unread[storage] = count

    @contextmanager
    def _block(self) -> Iterator[list[Statement]]:
        """Yield a list that gets the block's statements, in place of the enclosing list."""
        enclosing, origin, self._statements = self._statements, self._origin, []
        yield self._statements
        self._statements, self._origin = enclosing, origin

    @contextmanager
    def _loop_body(self) -> Iterator[list[Statement]]:
        """Collect a loop's statements, and keep the earlier buffers that they use to its end."""
        start, earlier = self._clock, list(self._buffers)
        with self._block() as body:
            yield body
        for buffer in earlier:
            if buffer.last >= start:
                buffer.last = max(buffer.last, self._clock - 1)

    def _test(self, condition: Pointer) -> None:
        """Count the reading of a condition as a step in the lifetimes of buffers."""
        self._keep_alive([condition])
        self._clock += 1

    def working_memory(
        self, region: Region, size: int, inputs: Sequence[int], outputs: Sequence[int]
    ) -> Pointer:
        """Return `size` bytes of the arena for the next call, which runs a region on a device.

        The device reads the region's inputs, and writes its outputs, at the given offsets in
        that memory, and may overwrite the rest. An input that nothing reads later is computed at
        its offset in the first place, and any other is copied there. The outputs stay where they
        are.
        """
        self._origin = region.nodes[0].origin
        reads = Counter(x for node in region.nodes for x in set(node.inputs) if not x.is_constant)
        slots: list[Pointer] = []
        for x in region.inputs:
            self._unread[self.at(x).storage] -= reads[x]
            slots.append(self.at(x) if self._may_move(x) else self.copy_of(x))
        memory = Buffer(align(size, self._alignment), self._clock, self._clock)
        self._buffers.append(memory)
        for slot, offset in zip(slots, inputs, strict=True):
            assert isinstance(slot.storage, Buffer)
            slot.storage.anchor = memory, offset
        self._keep_alive(slots)
        results: dict[int, Pointer] = {}
        for y, offset in zip(region.outputs, outputs, strict=True):
            if offset not in results:
                results[offset] = self.allocate(y)
                self._buffers[-1].anchor = memory, offset
            self._unread[self.bind(y, results[offset]).storage] -= reads[y]
        return Pointer(memory, torch.uint8)

    def _may_move(self, x: Value) -> bool:
        """Return whether `x` fills a buffer that is read no more, and whose place is still open."""
        storage = self.at(x).storage
        return (
            isinstance(storage, Buffer)
            and storage.size == x.type.max_bytes
            and not (self._unread[storage] or storage.anchor or storage.is_persistent)
            and storage not in self._read_only | self._updated | self._pinned
        )

    def _write_outputs_and_updates(self, graph: Graph) -> list[Pointer]:
        """Copy new values over the state and the updated inputs, and return the outputs' addresses.

        An output or a new value that one of those copies would overwrite is copied aside first.
        """
        targets = self._updated
        self._origin = Origin("output")
        outputs = [
            self.copy_of(y)
            if self.at(y).storage in targets or self._is_read_only(y)
            else self.at(y)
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

    def _place_buffers(self) -> int:
        """Give each buffer its offset, and return the bytes that they span, which is never 0."""
        end = plan_arena(self._buffers, self._alignment)
        # A margin may overlap other tensors, so it costs memory only at the arena's end.
        reaches = [buffer.offset + buffer.size + margin for buffer, margin in self._margins.items()]
        return align(max([end, 1, *reaches]), self._alignment)

    def _is_read_only(self, value: Value) -> bool:
        storage = self.at(value).storage
        return isinstance(storage, Constant) or storage in self._read_only

    def _may_overwrite(self, x: Value, node: Node) -> bool:
        """Return whether `x` fills a buffer of the result's shape that no later node reads."""
        size, storage = node.output.type.max_bytes, self.at(x).storage
        if self._is_read_only(x) or x.shape != node.output.shape:
            return False
        sharers = {other for other in node.inputs if self.at(other).storage is storage}
        return (
            isinstance(storage, Buffer)
            and storage.size == size
            and all((other.shape, other.type.max_bytes) == (x.shape, size) for other in sharers)
            and self._unread[storage] == len(sharers)
        )

    def _keep_alive(self, pointers: Iterable[Pointer]) -> None:
        for pointer in pointers:
            if isinstance(pointer.storage, Buffer):
                pointer.storage.last = self._clock
