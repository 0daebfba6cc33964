"""Turns a partitioned method into a plan: inputs, state, delegate and kernel calls, outputs."""

from lowerdeck.ir import Expr, Value
from lowerdeck.pte.checks import require_input_shapes, require_shared_state
from lowerdeck.pte.plan import Plan, Slot, TensorSlot
from lowerdeck.pte.state import used_states
from lowerdeck.pte.steps import StepEmitter


class MethodEmitter:
    """Fills in the plan of one method, around the calls of its steps."""

    def __init__(self, steps: StepEmitter) -> None:
        self._steps, self._plan, self._data = steps, steps.plan, steps.plan.data
        self._method = steps.compilation.module.methods[steps.plan.name]
        self._graph = self._method.graph
        self._out = steps.tensors_for(self._graph)
        self._written_in_place: dict[Value, TensorSlot] = {}

    def run(self) -> Plan:
        self._declare_inputs()
        self._declare_states()
        self._steps.emit(self._graph, self._out)
        self._declare_outputs()
        self._write_back()
        return self._plan

    def _declare_inputs(self) -> None:
        values, updates = iter(self._graph.inputs), self._graph.updates
        tensors = []
        for port in self._method.inputs:
            if port.type is None:
                self._plan.inputs.append(self._plan.literal(port.literal))
                continue
            value = next(values)
            # An input that the model writes stays in the caller's memory, where the caller sees it.
            buffer = None if value in updates else self._plan.buffer(port.type.max_bytes)
            slot = self._plan.tensor(port.type, buffer, channels_last=port.channels_last)
            self._plan.inputs.append(slot)
            tensors.append((value, slot))
        # Calls begin only now, so that all inputs count as alive from the start.
        require_input_shapes(self._plan, self._method.inputs)
        for value, slot in tensors:
            if not slot.buffer:
                stored = self._plan.tensor(value.type)
                self._out.point_at(slot, stored)
                self._written_in_place[value] = stored
                slot = self._out.copy(stored, into=value.type)
            self._out.bind(value, self._out.view(slot, value.type) if slot.channels_last else slot)

    def _declare_states(self) -> None:
        plan, arena = self._plan, self._plan.state_arena
        held = used_states(self._graph)
        initialized = arena.initialized_by(plan.name) if arena else list(held)
        for state in dict.fromkeys([*initialized, *held]):
            type = arena.types[state] if arena else held[state].type
            buffer = (
                arena.buffers[state] if arena else plan.buffer(type.max_bytes, is_persistent=True)
            )
            index = 0
            if state in initialized:
                initial = type.quant.quantize(state.initial) if type.quant else state.initial
                index = self._data.initial_state(initial)
            slot = plan.tensor(type, buffer, data_index=index)
            if state in held:
                self._written_in_place[held[state]] = self._out.bind(held[state], slot)
                self._out.destinations[self._graph.updates.get(held[state], held[state])] = slot
        if arena and arena.needs_sentinel(plan.name):
            require_shared_state(plan, arena)

    def _transient(self, value: Value) -> TensorSlot:
        """Return a slot that holds the value, after copying it if it is a constant or state."""
        slot = self._out.slot(value)
        is_transient = slot.buffer and not slot.buffer.is_persistent
        return slot if is_transient else self._out.copy(slot, into=value.type)

    def _declare_outputs(self) -> None:
        values = iter(self._graph.outputs)
        for port in self._method.outputs:
            slot: Slot
            if isinstance(port.literal, Expr):
                slot = self._plan.size(port.literal)
            elif port.type is None:
                slot = self._plan.literal(port.literal)
            else:
                slot = self._transient(next(values))
                slot = (
                    self._out.view(slot, port.type, channels_last=True)
                    if port.channels_last
                    else slot
                )
            self._plan.outputs.append(slot)

    def _write_back(self) -> None:
        """Store each update that did not happen in place.

        All new values are read before any is stored, since two states may swap.
        """
        pending = [
            (target, self._transient(value))
            for written, value in self._graph.updates.items()
            if value is not written
            if (target := self._written_in_place[written]).buffer is None
            or self._out.slot(value).buffer is not target.buffer
        ]
        for target, source in pending:
            self._out.call_in_place("copy_", target, source, False)
