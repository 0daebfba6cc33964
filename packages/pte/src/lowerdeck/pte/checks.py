"""Emits run-time checks, which make a call of a `.pte` fail where its result would be wrong."""

from lowerdeck.backend import lowering
from lowerdeck.ir import Node, Port, dims, ops
from lowerdeck.pte.emitter import KernelEmitter
from lowerdeck.pte.plan import Plan, TensorSlot
from lowerdeck.pte.state import SENTINEL, StateArena


@lowering(ops.check)
def check(out: KernelEmitter, node: Node) -> None:
    out.plan.require(out.slot(node.inputs[0]), node.attrs.message)


def require_input_shapes(plan: Plan, ports: list[Port]) -> None:
    """Check every axis of each input that has a dynamic shape.

    The runtime checks the whole shape of a static input, but of a dynamic one only the rank and the
    largest number of elements.
    """
    bounded: set[dims.Symbol] = set()
    for port, slot in zip(ports, plan.inputs, strict=True):
        if not isinstance(slot, TensorSlot) or slot.type.is_static:
            continue
        message = f"The input `{port.name}` must have the shape of {slot.type.with_ranges()}."
        for axis, size in enumerate(slot.type.shape):
            actual = plan.size_of_input(slot, axis)
            if (expected := plan.size(size)) is not actual:
                plan.require(plan.compare("eq", actual, expected), message)
            for symbol in dims.symbols(size):
                if symbol not in bounded:
                    bounded.add(symbol)
                    value = plan.size(dims.of(symbol))
                    plan.require(plan.compare("ge", value, plan.literal(symbol.low)), message)
                    plan.require(plan.compare("le", value, plan.literal(symbol.high)), message)


def require_shared_state(plan: Plan, arena: StateArena) -> None:
    """Check that this method's state lies in the memory that the first method initialized."""
    sentinel = plan.tensor(arena.types[SENTINEL], arena.buffers[SENTINEL])
    found = plan.integer("aten::_local_scalar_dense", sentinel)
    plan.require(
        plan.compare("eq", found, plan.literal(SENTINEL.initial.item())),
        # The remedy comes first, as the runtime's log keeps only about 130 characters.
        f"Set the Module's share_memory_arenas=true, and load `{arena.first_method}` first: "
        f"`{plan.name}` shares state with other methods.",
    )
