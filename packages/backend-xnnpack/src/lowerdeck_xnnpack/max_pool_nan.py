"""The pass that restores NaN after the runtime's max pool kernel, which skips NaN inputs."""

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Node, Value, dims, ops
from lowerdeck.passes import Pass, may_hold_nan

_WITH_INDICES = torch.ops.aten.max_pool2d_with_indices.default


def _peaks_with_nan(b: Builder, node: Node) -> Value:
    (x,) = node.inputs
    has_nan = b.like(node, b.cast(b.not_equal(x, x), torch.uint8))
    return b.where(b.cast(has_nan, torch.bool), torch.nan, node.output)


def _indices_with_nan(b: Builder, node: Node) -> Value:
    """Return the pool's indices, pointing to a window's last NaN if it has one, as in PyTorch."""
    x, *geometry = ops.fill_operands(node.attrs.arguments, node.inputs).values()
    positions = b.reshape(b.iota(size=dims.product(x.shape[-2:])), x.shape[-2:])
    indices = node.outputs[1]
    nan_positions = b.where(b.equal(x, x), -1, positions)
    last, _ = b.call(_WITH_INDICES, nan_positions, *geometry, types=[indices.type] * 2)
    return b.where(b.less(last, 0), indices, last)


def _restore_nan(compilation: Compilation) -> None:
    for graph in compilation.module.graphs:
        for node in graph:
            if node.op is ops.max_pool and not compilation.lowerings.find(node):
                result, restore = node.output, _peaks_with_nan
            elif node.op is ops.aten and node.attrs.overload is _WITH_INDICES:
                result, restore = node.outputs[1], _indices_with_nan
            else:
                continue
            if may_hold_nan(node.inputs[0]):
                users = list(result.users)
                graph.replace_uses(
                    result, restore(Builder.at(graph, node, before=node.next), node), users
                )


MAX_POOL_NAN = Pass("max-pool-nan", _restore_nan)
"""The pass that restores NaN. It follows `decompose`, which decides what stays on kernels."""
