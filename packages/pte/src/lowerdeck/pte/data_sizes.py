"""Lowerings of the operators by which a tensor's values decide a size."""

from lowerdeck.backend import lowering
from lowerdeck.ir import Node, ops
from lowerdeck.passes import value_range
from lowerdeck.pte.emitter import KernelEmitter


@lowering(ops.define_size)
def define_size(out: KernelEmitter, node: Node) -> None:
    """Read the number into an integer slot, and check it against the bounds of the memory plan."""
    plan, symbol, message = out.plan, node.attrs.symbol, node.attrs.message
    size = plan.integer("aten::_local_scalar_dense", out.slot(node.inputs[0]))
    least, most = value_range(node.inputs[0])
    if least < symbol.low:
        plan.require(plan.compare("ge", size, plan.literal(symbol.low)), message)
    if most > symbol.high:
        plan.require(plan.compare("le", size, plan.literal(symbol.high)), message)
    plan.define_size(symbol, size)


@lowering(ops.nonzero)
def nonzero(out: KernelEmitter, node: Node) -> None:
    out.call("nonzero.out", node.inputs[0], into=node.output)
