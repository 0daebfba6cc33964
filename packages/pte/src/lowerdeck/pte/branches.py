"""Lowers a `cond` to jumps, so that only the branch that is taken runs."""

from lowerdeck.backend import lowering
from lowerdeck.ir import Node, ops, updated_operands
from lowerdeck.pte.emitter import KernelEmitter
from lowerdeck.pte.kernel_rules import not_quantized
from lowerdeck.pte.plan import Label, TensorSlot
from lowerdeck.pte.steps import NestedEmitter


@lowering(ops.cond, exempt_from=[not_quantized], note="Jumps. Only the branch that is taken runs.")
def cond_by_jumps(nested: NestedEmitter, node: Node) -> None:
    """Emit one branch after the other. Both write their outputs to the same slots."""
    out, plan = nested.tensors, nested.tensors.plan
    predicate, *operands = map(out.slot, node.inputs)
    writable = list(filter(out.is_free, operands))
    results = _result_slots(out, node)
    otherwise, end = Label(), Label()
    plan.jump(otherwise, unless=predicate)
    with plan.block():
        nested.run(node.attrs.if_true, operands, results, writable)
    plan.jump(end)
    plan.place(otherwise)
    with plan.block():
        nested.run(node.attrs.if_false, operands, results, writable)
    plan.place(end)


def _result_slots(out: KernelEmitter, node: Node) -> list[TensorSlot]:
    """Give each result a slot: if possible its destination, or that of the operand that it updates.

    A branch that leaves state alone then copies nothing, and the other writes it in place.
    """
    slots: list[TensorSlot] = []
    for position, y in enumerate(node.outputs):
        candidates = [out.destinations.get(y), *map(out.slot, updated_operands(node, position))]
        taken = {slot.place for slot in slots}
        free = (slot for slot in candidates if slot and out.is_free(slot))
        slot = next((slot for slot in free if slot.place not in taken), None)
        slots.append(out.bind(y, slot or out.plan.new_tensor(y.type)))
    return slots
