"""The execution plan of one method of a `.pte`: its table of values, and its instructions."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.backend import Buffer, Step, plan_arena
from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import Dim, Expr, Symbol, TensorType, dims
from lowerdeck.pte import schema
from lowerdeck.pte.data import ALIGNMENT, OVERREAD_BYTES, DataSegments
from lowerdeck.pte.state import StateArena

_ARENA, _SHARED_ARENA = 1, 2
"""Runtimes that share memory between methods expect their state in the second arena."""
_SIZE_KERNELS = {"floordiv": "floordiv", "min": "sym_min", "max": "sym_max"}

Place = tuple[Buffer, int]
"""A buffer of the arena, and an offset in it."""


@dataclass(eq=False)
class Slot:
    """An entry in the method's table of values."""

    index: int


@dataclass(eq=False)
class ListSlot(Slot):
    """A list in the table of values, with the slots or numbers that it holds."""

    items: Sequence[object]


@dataclass(eq=False)
class TensorSlot(Slot):
    """A tensor in the table of values.

    It lies in a buffer of the arena, or is a constant, or else lies in the caller's memory.
    """

    type: TensorType
    buffer: Buffer | None = None
    offset: int = 0
    data_index: int = 0
    """The index of the constant, or for a tensor with a buffer, of the state's initial value."""
    channels_last: bool = False

    @property
    def place(self) -> Place | None:
        """Where the tensor starts, if it lies in the arena. Views of one tensor have one place."""
        return (self.buffer, self.offset) if self.buffer else None


@dataclass(eq=False)
class Label:
    """A place among the instructions, to which others jump."""

    position: int = -1


class Plan:
    """Collects a method's values, instructions and buffers, and encodes them for the file."""

    def __init__(
        self, name: str, data: DataSegments, state_arena: StateArena | None = None
    ) -> None:
        self.name, self.data, self.state_arena = name, data, state_arena
        self.inputs: list[Slot] = []
        self.outputs: list[Slot] = []
        self.kernel_calls: Counter[str] = Counter()
        self.delegate_calls = 0
        self.arena_bytes = 0
        self.step: Step | None = None
        """The step that the next calls belong to."""
        self.steps_of_instructions: list[Step | None] = []
        """The step that each instruction belongs to."""
        self.compile_specs: dict[int, Mapping[str, bytes]] = {}
        """The compile specs of each payload, by its segment."""
        self._values: list[TensorSlot | tuple[str, dict[str, Any]]] = []
        self._instructions: list[tuple[str, str | int | Label, list[Slot]]] = []
        self._buffers: list[Buffer] = []
        self._literals: dict[tuple[str, str], Slot] = {}
        self._sizes: dict[Dim, Slot] = {}
        self._delegates: dict[tuple[str, int], int] = {}
        self._input_sizes: dict[tuple[Slot, int], Slot] = {}
        self._failures: dict[str, Label] = {}

    def buffer(self, size: int, is_persistent: bool = False) -> Buffer:
        """Allocate arena memory whose lifetime starts at the next instruction."""
        self._buffers.append(
            Buffer(size, len(self._instructions), len(self._instructions), is_persistent)
        )
        return self._buffers[-1]

    def tensor(
        self, type: TensorType, buffer: Buffer | None = None, offset: int = 0, **details: Any
    ) -> TensorSlot:
        if buffer:
            # The bound of a dynamic view's shape can be looser than that of its base.
            buffer.size = max(buffer.size, offset + type.max_bytes)
        slot = TensorSlot(len(self._values), type, buffer, offset, **details)
        self._values.append(slot)
        return slot

    def new_tensor(self, type: TensorType) -> TensorSlot:
        return self.tensor(type, self.buffer(type.max_bytes))

    def literal(self, value: object) -> Slot:
        kind = "none" if value is None else type(value).__name__
        if (kind, repr(value)) not in self._literals:
            self._literals[kind, repr(value)] = self._add(
                kind, {} if value is None else {"value": value}
            )
        return self._literals[kind, repr(value)]

    def sequence(self, kind: str, items: Sequence[Any]) -> Slot:
        """Add a list of one of the schema's kinds. Slots and None are stored as references."""
        listed = [
            item.index if isinstance(item, Slot) else -1 if item is None else item for item in items
        ]
        return ListSlot(self._add(kind, {"items": listed}).index, items)

    def call_kernel(self, name: str, arguments: Sequence[Slot]) -> None:
        self.kernel_calls[name] += 1
        self._call("kernel", name, arguments)

    def call_delegate(self, backend: str, payload: int, arguments: Sequence[Slot]) -> None:
        """Emit a delegate call. Calls of one payload share one copy of its packed weights."""
        self.delegate_calls += 1
        self._call(
            "delegate",
            self._delegates.setdefault((backend, payload), len(self._delegates)),
            arguments,
        )

    def size(self, size: Dim) -> Slot:
        """Return an integer slot that holds a size. A dynamic size is computed by kernel calls."""
        if isinstance(size, int):
            return self.literal(size)
        if size not in self._sizes:
            self._sizes[size] = self._compute_size(size)
        return self._sizes[size]

    def define_size(self, symbol: Symbol, value: Slot) -> None:
        """Record that an integer slot holds a size which no input's shape gives."""
        self._sizes[dims.of(symbol)] = value

    def integer(self, kernel: str, *operands: Slot) -> Slot:
        """Call a kernel that returns an integer, and return the slot of that integer."""
        result = self._add("int", {"value": 0})
        self.call_kernel(kernel, [*operands, result])
        return result

    def size_of_input(self, tensor: TensorSlot, axis: int) -> Slot:
        """Return an integer slot that holds the run-time size of one axis of an input."""
        if (tensor, axis) not in self._input_sizes:
            size = self.integer("aten::sym_size.int", tensor, self.literal(axis))
            self._input_sizes[tensor, axis] = size
        return self._input_sizes[tensor, axis]

    def compare(self, relation: str, left: Slot, right: Slot) -> Slot:
        """Return a boolean slot that compares two integers. `relation` is "eq", "le" or "ge"."""
        result = self._add("bool", {"value": False})
        self.call_kernel(f"executorch_prim::{relation}.Scalar", [left, right, result])
        return result

    def require(self, condition: Slot, message: str) -> None:
        """Fail the call with `message` unless a boolean, or all of a boolean tensor, is true."""
        self.jump(self._failures.setdefault(message, Label()), unless=condition)

    def jump(self, label: Label, unless: Slot | None = None) -> None:
        """Continue at a label, unless a given boolean, or all of a boolean tensor, is true."""
        self._call("jump", label, [unless or self.literal(False)])

    def place(self, label: Label) -> None:
        """Put a label at the next instruction."""
        label.position = len(self._instructions)

    @contextlib.contextmanager
    def block(self) -> Iterator[None]:
        """Enclose instructions that may be jumped over, so later ones do not reuse their sizes."""
        known = dict(self._sizes), dict(self._input_sizes)
        yield
        self._sizes, self._input_sizes = known

    @contextlib.contextmanager
    def loop(self, goes_on: Slot) -> Iterator[None]:
        """Enclose instructions that are repeated for as long as a boolean tensor is true."""
        end = Label()
        with self._repeated() as start:
            self.jump(end, unless=goes_on)
            yield
            self.jump(start)
        self.place(end)

    @contextlib.contextmanager
    def counting(self, start: Dim, stop: Dim, reverse: bool) -> Iterator[Slot]:
        """Enclose instructions that run for each integer from `start` up to, but without, `stop`.

        The integer is in the slot that is yielded. With `reverse`, it counts down.
        """
        first, last = map(self.size, (stop - 1, start) if reverse else (start, stop - 1))
        index, end = self._add("int", {"value": 0}), Label()
        if dims.lower(stop - start) < 1:
            self.jump(end, unless=self.compare("ge" if reverse else "le", first, last))
        self._call("move", "", [first, index])
        with self._repeated() as top:
            yield index
            is_last = self.compare("eq", index, last)
            stride = self.literal(-1 if reverse else 1)
            self.call_kernel("executorch_prim::add.Scalar", [index, stride, index])
            self.jump(top, unless=is_last)
        self.place(end)

    @contextlib.contextmanager
    def _repeated(self) -> Iterator[Label]:
        """Yield the label of a loop's start, and keep what the loop reads alive until its end."""
        start, earlier = Label(len(self._instructions)), list(self._buffers)
        with self.block():
            yield start
        for buffer in earlier:
            if buffer.last >= start.position:
                buffer.last = len(self._instructions) - 1

    def plan_memory(self) -> None:
        self._touch(self.outputs)
        used = plan_arena(self._buffers, ALIGNMENT)
        self.arena_bytes = used + OVERREAD_BYTES

    def as_table(self) -> dict[str, Any]:
        """Return the method as a value of the schema's table for methods."""
        kernels = [*self.kernel_calls, *[schema.FAILING_KERNEL] * bool(self._failures)]
        kernels = list(dict.fromkeys(kernels))
        inputs, outputs = ([slot.index for slot in slots] for slots in (self.inputs, self.outputs))
        instructions = [{"call": call} for call in self._encode_instructions(kernels)]
        return {
            "name": self.name,
            "containers": {"inputs": "", "outputs": ""},
            "values": [
                {"value": self._tensor_value(v) if isinstance(v, TensorSlot) else v}
                for v in self._values
            ],
            "inputs": inputs,
            "outputs": outputs,
            "chains": [{"inputs": inputs, "outputs": outputs, "instructions": instructions}],
            "operators": [
                {"name": name.partition(".")[0], "overload": name.partition(".")[2]}
                for name in kernels
            ],
            "delegates": [
                {
                    "id": backend,
                    "payload": {"location": schema.IN_SEGMENT, "index": payload},
                    "compile_specs": [
                        {"key": key, "value": value}
                        for key, value in self.compile_specs[payload].items()
                    ],
                }
                for backend, payload in self._delegates
            ],
            "arena_sizes": [
                0,
                self.arena_bytes,
                *([self.state_arena.size] if self.state_arena else []),
            ],
        }

    def format_calls(self) -> str:
        def name(slot: Slot) -> str:
            return (
                f"${slot.index}: {slot.type}" if isinstance(slot, TensorSlot) else f"${slot.index}"
            )

        def target(callee: str | int | Label) -> str | int:
            if not isinstance(callee, Label):
                return callee
            return "to a failure" if callee in self._failures.values() else f"to {callee.position}"

        return "\n".join(
            f"{kind} {target(callee)}({', '.join(map(name, slots))})"
            for kind, callee, slots in self._instructions
        )

    def format_memory(self) -> str:
        rows = (
            f"{b.offset:>10} {b.size:>10} bytes, calls {b.first} to {b.last}" for b in self._buffers
        )
        return "\n".join([f"arena of {self.arena_bytes} bytes", *rows])

    def _encode_instructions(self, kernels: list[str]) -> list[tuple[str, dict[str, Any]]]:
        """Encode the instructions, then one failing call for each message, to which checks jump."""
        instructions = list(self._instructions)
        if self._failures:
            end = Label(len(instructions) + 1 + len(self._failures))
            instructions.append(("jump", end, [self.literal(False)]))
            empty = self.tensor(TensorType(torch.float32, (0,)))
            for message, label in self._failures.items():
                label.position, text = (
                    len(instructions),
                    self.literal(schema.FAILURE_PREFIX + message),
                )
                instructions.append(("kernel", schema.FAILING_KERNEL, [empty, text, empty, empty]))

        def encode(kind: str, callee: str | int | Label, slots: list[Slot]) -> dict[str, Any]:
            if isinstance(callee, Label):
                return {"unless": slots[0].index, "destination": callee.position}
            if kind == "move":
                return {"source": slots[0].index, "destination": slots[1].index}
            index = kernels.index(callee) if isinstance(callee, str) else callee
            return {"index": index, "args": [slot.index for slot in slots]}

        return [(kind, encode(kind, callee, slots)) for kind, callee, slots in instructions]

    def _add(self, kind: str, fields: dict[str, Any]) -> Slot:
        self._values.append((kind, fields))
        return Slot(len(self._values) - 1)

    def _call(self, kind: str, callee: str | int | Label, arguments: Sequence[Slot]) -> None:
        self._touch(arguments)
        self.steps_of_instructions.append(self.step)
        self._instructions.append((kind, callee, list(arguments)))

    def _touch(self, slots: Sequence[object]) -> None:
        """Extend the lifetime of the slots' buffers to the next instruction."""
        for slot in slots:
            if isinstance(slot, ListSlot):
                self._touch(slot.items)
            elif isinstance(slot, TensorSlot) and slot.buffer:
                slot.buffer.last = len(self._instructions)

    def _arithmetic(self, name: str, *operands: Slot) -> Slot:
        return functools.reduce(
            functools.partial(self.integer, f"executorch_prim::{name}.Scalar"), operands
        )

    def _compute_size(self, size: Expr) -> Slot:
        match size.terms:
            case (((Symbol() as symbol,), 1),):
                return self._read_symbol(symbol)
            case (((dims.Call() as call,), 1),):
                return self._arithmetic(
                    _SIZE_KERNELS[call.function], self.size(call.left), self.size(call.right)
                )
        terms = []
        for monomial, coefficient in size.terms:
            factors = [self.size(dims.of(atom)) for atom in monomial]
            factors += [self.literal(coefficient)] if coefficient != 1 or not factors else []
            terms.append(self._arithmetic("mul", *factors))
        return self._arithmetic("add", *terms)

    def _read_symbol(self, symbol: Symbol) -> Slot:
        """Compute a symbol from the first input axis whose size is linear in it."""
        for slot in self.inputs:
            for axis, size in enumerate(slot.type.shape if isinstance(slot, TensorSlot) else ()):
                match dims.as_linear(size):
                    case (found, scale, offset) if found == symbol:
                        assert isinstance(slot, TensorSlot)
                        value = self.size_of_input(slot, axis)
                        value = (
                            self._arithmetic("sub", value, self.literal(offset))
                            if offset
                            else value
                        )
                        return (
                            value
                            if scale == 1
                            else self._arithmetic("floordiv", value, self.literal(scale))
                        )
        raise InvalidGraphError(f"No input's shape gives the size {symbol}.")

    def _tensor_value(self, slot: TensorSlot) -> tuple[str, dict[str, Any]]:
        fields: dict[str, Any] = {
            "scalar_type": schema.SCALAR_TYPES[slot.type.dtype],
            "sizes": slot.type.max_shape,
            "dim_order": schema.CHANNELS_LAST if slot.channels_last else range(slot.type.rank),
            "data_index": slot.data_index,
            "dynamism": schema.STATIC if slot.type.is_static else schema.BOUNDED,
        }
        if slot.buffer:
            high, low = divmod(slot.buffer.offset + slot.offset, 1 << 32)
            arena = _SHARED_ARENA if self.state_arena and slot.buffer.is_persistent else _ARENA
            fields["allocation"] = {"arena": arena, "offset_low": low, "offset_high": high}
        elif slot.data_index and self.data.has_separate_weights:
            layout = {name: fields[name] for name in ("scalar_type", "sizes", "dim_order")}
            key = self.data.external(slot.data_index, layout)
            fields |= {"data_index": 0, "extra": {"name": key, "is_external": True}}
        return "tensor", fields
