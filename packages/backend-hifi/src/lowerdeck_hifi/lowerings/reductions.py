"""The lowering of quantized sums and maxima."""

import torch

from lowerdeck.backend import data_is, lowering, support_rule
from lowerdeck.c_folder import SCRATCH, Emitter
from lowerdeck.ir import Node, ops
from lowerdeck_hifi import operators, scratch
from lowerdeck_hifi.axes import reduction_for_nnlib
from lowerdeck_hifi.lowerings.scaled import ASYMMETRIC


@support_rule
def fits_four_axes(node: Node) -> str | None:
    """The input's axes can be regrouped into four, of which no reduced one is longer than 1024."""
    shape = node.inputs[0].type.max_shape
    return None if reduction_for_nnlib(shape, node.attrs.axes) else f"they are {shape}"


@lowering(
    operators.scaled_sum,
    ops.amax,
    rules=[data_is(torch.int8, torch.int16), fits_four_axes],
    note="nnlib.",
)
def reduce_in_nnlib(out: Emitter, node: Node) -> None:
    (x,), is_sum = node.inputs, node.op is operators.scaled_sum
    fitted = reduction_for_nnlib(x.type.max_shape, node.attrs.axes)
    assert fitted
    (shape, axes), attrs, type = fitted, node.attrs, ASYMMETRIC[x.dtype]
    reduced = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    out.call(
        f"xa_nn_reduce_{'mean' if is_sum else 'max'}_4D_{type}_{type}",
        *(out.result(node), reduced, out.at(x), shape, axes, len(shape), len(shape), len(axes)),
        *((attrs.zero_points[0], *attrs.scale, attrs.zero_points[1]) if is_sum else ()),
        SCRATCH,
        scratch=scratch.reduction(shape, axes, x.dtype, is_sum),
    )
