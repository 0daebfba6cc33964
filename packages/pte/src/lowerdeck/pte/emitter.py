"""Assigns each value of a graph a tensor in a plan, and emits kernel calls on those tensors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck.backend import Step
from lowerdeck.ir import Expr, Graph, Shape, TensorType, Value
from lowerdeck.pte import schema
from lowerdeck.pte.data import DataSegments
from lowerdeck.pte.plan import Place, Plan, Slot, TensorSlot

Tensor = Value | TensorSlot
Result = Tensor | TensorType


class TypedList:
    """A list argument with its kind in the schema, for lists whose items do not reveal the kind."""

    def __init__(self, kind: str, items: Sequence[Any]) -> None:
        self.kind, self.items = kind, items


class KernelEmitter:
    """The emitter that the lowerings of the runtime's own kernels receive.

    One emitter serves one run of a graph. It tracks the last step that needs each place in the
    arena, so that updates happen in place where that is safe, and so that a value is computed
    directly into its destination.
    """

    def __init__(self, plan: Plan, data: DataSegments, graph: Graph, steps: Sequence[Step]) -> None:
        self.plan, self._data = plan, data
        self.step = -1
        self._slots: dict[Value, TensorSlot] = {}
        self._sizes: dict[Value, Slot] = {}
        self._needed_until: dict[Place | None, float] = {}
        self._last_read: dict[Value, float] = {
            v: number for number, step in enumerate(steps) for v in step.inputs
        }
        self._last_read |= dict.fromkeys(graph.end.inputs, math.inf)
        self.destinations: dict[Value, TensorSlot] = {}
        """The slot in which a value must end up, such as the state that it is the update of."""

    def slot(self, tensor: Tensor) -> TensorSlot:
        """Return the slot that holds a value. A constant is stored on its first use."""
        if isinstance(tensor, TensorSlot):
            return tensor
        if tensor not in self._slots:
            assert tensor.data is not None
            self._slots[tensor] = self.plan.tensor(
                tensor.type, data_index=self._data.constant(tensor.data)
            )
        return self._slots[tensor]

    def bind(self, value: Value, slot: TensorSlot) -> TensorSlot:
        """Record that `slot` holds `value` from now on, and return the slot."""
        self._slots[value] = slot
        known = self._needed_until.get(slot.place, -1)
        self._needed_until[slot.place] = max(known, self._last_read.get(value, self.step))
        return slot

    def protect(self, slot: TensorSlot) -> None:
        """Let no step overwrite a slot, since it is read after this run of the graph."""
        self._needed_until[slot.place] = math.inf

    def is_free(self, slot: TensorSlot, reads_first: bool = True) -> bool:
        """Return whether the current step may overwrite a slot, if it `reads_first` or not."""
        last_needed = self._needed_until.get(slot.place, -1)
        return slot.buffer is not None and last_needed < self.step + reads_first

    def result(self, result: Result, reads_first: bool = False) -> TensorSlot:
        """Return a slot for a value that the current step computes, or for a temporary of a type.

        `reads_first` says that the step finishes reading its operands before it writes.
        """
        if not isinstance(result, Value):
            return self.plan.new_tensor(result) if isinstance(result, TensorType) else result
        if (wanted := self.destinations.get(result)) and self.is_free(wanted, reads_first):
            return self.bind(result, wanted)
        return self.bind(result, self.plan.new_tensor(result.type))

    def call(self, kernel: str, *arguments: Any, into: Result | Sequence[Result]) -> TensorSlot:
        """Call a kernel's out variant with the arguments of its schema. Return its first result.

        `into` lists the results. A kernel name without a namespace is in `aten`.
        """
        slots = [self._argument(argument) for argument in arguments]
        results = [self.result(each) for each in (into if isinstance(into, Sequence) else [into])]
        returned = results[0] if len(results) == 1 else self.plan.sequence("tensor_list", results)
        name = kernel if "::" in kernel else f"aten::{kernel}"
        self.plan.call_kernel(name, [*slots, *results, returned])
        return results[0]

    def call_in_place(self, kernel: str, target: TensorSlot, *arguments: Any) -> None:
        """Call an `aten` kernel that writes to its first argument, `target`."""
        self.plan.call_kernel(f"aten::{kernel}", [target, *map(self._argument, arguments), target])

    def copy(self, source: Tensor, into: Result) -> TensorSlot:
        """Copy a tensor to a slot, to the slot of a value, or to a temporary of a type."""
        return self.call("alias_copy.out", source, into=into)

    def fill(self, value: Value, number: float) -> None:
        """Give the slot that already holds a value the value's shape, and one number throughout."""
        slot = self.slot(value)
        shape, filler = self._argument(value.shape), self.plan.literal(number)
        self.plan.call_kernel("aten::full.out", [shape, filler, slot, slot])

    def overwritable(self, x: Value, result: Value, also_read: Sequence[Value]) -> TensorSlot:
        """Return a slot that holds `x`, for `result` to overwrite: a copy if `x` is read later."""
        slot = self.slot(x)
        is_shared = any(self.slot(other).buffer is slot.buffer for other in also_read)
        if self.is_free(slot) and not is_shared:
            return self.bind(result, slot)
        return self.copy(x, into=result)

    def view(
        self, source: Tensor, type: TensorType, channels_last: bool = False, offset: int = 0
    ) -> TensorSlot:
        """Return a view of a tensor's memory. Only a dynamic shape needs a call, to resize it."""
        base = self.slot(source)
        data_index = 0 if base.buffer else base.data_index
        view = self.plan.tensor(
            type,
            base.buffer,
            base.offset + offset,
            data_index=data_index,
            channels_last=channels_last,
        )
        if not type.is_static:
            self.point_at(base, view)
        return view

    def prefix_view(
        self, source: Value, type: TensorType, offset: int, length: Value, axis: int = 1
    ) -> TensorSlot:
        """Return a view whose `axis` has the size that the scalar `length` holds at run time.

        No kernel makes a view of fewer elements, but `empty` resizes its result and writes nothing.
        """
        base = self.slot(source)
        assert base.buffer or (base.data_index and not offset)
        data_index = 0 if base.buffer else base.data_index
        view = self.plan.tensor(type, base.buffer, base.offset + offset, data_index=data_index)
        sizes = [
            self._as_size(length) if index == axis else self.plan.size(size)
            for index, size in enumerate(type.shape)
        ]
        shape = self.plan.sequence("int_list", sizes)
        self.plan.call_kernel("aten::empty.out", [shape, self.plan.literal(None), view, view])
        return view

    def resize(self, slot: TensorSlot, shape: Shape) -> None:
        """Emit a call that gives a dynamic tensor a shape, and leaves its memory as it is."""
        no_format = self.plan.literal(None)
        self.plan.call_kernel("aten::empty.out", [self._argument(shape), no_format, slot, slot])

    def _as_size(self, number: Value) -> Slot:
        if number not in self._sizes:
            whole = TensorType(torch.int64, number.shape)
            stored = self.call("_to_copy.out", number, False, None, into=whole)
            self._sizes[number] = self.plan.integer("aten::_local_scalar_dense", stored)
        return self._sizes[number]

    def point_at(self, base: TensorSlot, view: TensorSlot) -> None:
        """Emit a call that gives `view` its size, and the address of `base`, at run time."""
        self.plan.call_kernel(
            "executorch_prim::et_view.default", [base, self._argument(view.type.shape), view]
        )

    def _argument(self, argument: Any) -> Slot:
        match argument:
            case Value():
                return self.slot(argument)
            case Slot():
                return argument
            case Expr():
                return self.plan.size(argument)
            case torch.dtype():
                return self.plan.literal(schema.SCALAR_TYPES[argument])
            case TypedList(kind="float_list" | "bool_list"):
                return self.plan.sequence(argument.kind, argument.items)
            case TypedList():
                return self.plan.sequence(
                    argument.kind, [item and self.slot(item) for item in argument.items]
                )
            case list() | tuple() | range():
                return self.plan.sequence("int_list", [self.plan.size(size) for size in argument])
        return self.plan.literal(argument)


@dataclass(frozen=True)
class BodyEmitter:
    """The emitter for a plugin's operator whose nested graph is one call of the delegate."""

    tensors: KernelEmitter
    """The emitter for the tensors and kernel calls around the body."""
    _delegate_id: str
    _payload: int
    _constants: Sequence[Value]

    def call_body(self, arguments: Sequence[TensorSlot]) -> None:
        """Emit a call of the body. `arguments` are its inputs, followed by its outputs."""
        constants = map(self.tensors.slot, self._constants)
        self.tensors.plan.call_delegate(self._delegate_id, self._payload, [*arguments, *constants])
