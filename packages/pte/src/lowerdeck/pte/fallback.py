"""The ExecuTorch runtime's own kernels, which run whatever a delegate refuses."""

from lowerdeck.backend import Fallback, LoweringTable, lowerings_in
from lowerdeck.ir import Node, ops
from lowerdeck.pte import (
    aten_kernels,
    branches,
    checks,
    data_sizes,
    kernel_rules,
    kernels,
    loops,
    spatial_kernels,
)

_CALL_OVERHEAD_STEPS = 20


def _cost(node: Node) -> float:
    """Estimate a kernel's time by the elements that it handles, since most are scalar loops."""
    if node.op in (ops.reshape, ops.define_size) or node.subgraphs:
        return 0
    written = node.inputs[2] if node.op is ops.put else node.output
    return _CALL_OVERHEAD_STEPS + max(node.arithmetic, written.type.max_elements)


RUNTIME_KERNELS = Fallback(
    LoweringTable(
        kernel_rules.GENERAL,
        lowerings_in(kernels, spatial_kernels, aten_kernels, checks, data_sizes, branches, loops),
    ),
    _cost,
)
"""The `Fallback` that runs operators on the stock ExecuTorch runtime's own kernels."""

KERNEL_ADVICE = {
    ops.take: "A lookup only copies the rows that it finds, so this is cheap.",
    ops.put: "State is written in place, so a cache write is cheap.",
}
"""The entries of `Target.advice` that hold for any target that falls back on `RUNTIME_KERNELS`."""
