"""Runs a PyTorch operator that the IR lacks on the runtime's kernel of the same name."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lowerdeck.backend import lowering, support_rule
from lowerdeck.ir import Node, Value, dtype_name, ops
from lowerdeck.pte.emitter import KernelEmitter, TypedList

# Out variants that the stock runtime registers, for operators that import leaves as they are.
_FOR_ANY_TYPE = """
    acos.out acosh.out asin.out asinh.out atan.out atan2.out atanh.out cosh.out sinh.out tan.out
    expm1.out log1p.out isinf.out isnan.out sign.out prod.out prod.int_out
    bitwise_and.Scalar_out bitwise_and.Tensor_out bitwise_or.Scalar_out bitwise_or.Tensor_out
    bitwise_xor.Scalar_out bitwise_xor.Tensor_out bitwise_not.out
    gather.out scatter.src_out scatter.value_out scatter_add.out masked_scatter.out
    index.Tensor_out index_put.out
"""
_FOR_NUMBERS = """
    div.out_mode div.Scalar_mode_out fmod.Tensor_out fmod.Scalar_out topk.values
    bitwise_left_shift.Tensor_out bitwise_left_shift.Tensor_Scalar_out
    bitwise_right_shift.Tensor_out bitwise_right_shift.Tensor_Scalar_out max_pool2d_with_indices.out
"""
_FOR_FLOATS = """
    avg_pool2d.out _adaptive_avg_pool2d.out grid_sampler_2d.out _cdist_forward.out
    _pdist_forward.out upsample_nearest2d.vec_out upsample_bilinear2d.vec_out
"""
ATEN_KERNELS = sorted((_FOR_ANY_TYPE + _FOR_NUMBERS + _FOR_FLOATS).split())

_LIST_KINDS = {
    "List[Tensor]": "tensor_list",
    "List[Optional[Tensor]]": "optional_tensor_list",
    "List[float]": "float_list",
    "Optional[List[float]]": "float_list",
    "List[bool]": "bool_list",
}


def _inputs(overload: OpOverload) -> list[tuple[str, str]]:
    return [(a.name, str(a.type)) for a in overload._schema.arguments if not a.is_out]


@functools.cache
def _kernel_for(overload: OpOverload) -> str | None:
    """Return the registered out variant that takes the same inputs as `overload`, if any."""
    for kernel in ATEN_KERNELS:
        name, _, variant = kernel.partition(".")
        is_named = overload._schema.name == f"aten::{name}"
        if is_named and _inputs(getattr(overload.overloadpacket, variant)) == _inputs(overload):
            return kernel
    return None


@support_rule
def has_kernel(node: Node) -> str | None:
    """The PyTorch operator has a kernel of the same name."""
    return None if _kernel_for(node.attrs.overload) else f"it is `{node.attrs.overload}`"


@support_rule
def kernel_takes_operands(node: Node) -> str | None:
    """The data is of a type that the kernel takes, and no number comes from `.item()`."""
    overload, dtype = node.attrs.overload, (node.inputs or node.outputs)[0].dtype
    kernel = _kernel_for(overload)
    if (kernel in _FOR_FLOATS.split() and not dtype.is_floating_point) or (
        kernel in _FOR_NUMBERS.split() and dtype == torch.bool
    ):
        return f"the data is {dtype_name(dtype)}"
    arguments = ops.fill_operands(node.attrs.arguments, node.inputs)
    for name, kind in _inputs(overload):
        items = arguments[name] if isinstance(arguments[name], list) else [arguments[name]]
        if "Tensor" not in kind and any(isinstance(item, Value) for item in items):
            return f"`{name}` comes from `.item()`"
    return None


_OPERATORS = dict.fromkeys(f"`{kernel.partition('.')[0]}`" for kernel in ATEN_KERNELS)


@lowering(
    ops.aten, rules=[has_kernel, kernel_takes_operands], note=f"Kernels: {', '.join(_OPERATORS)}."
)
def aten(out: KernelEmitter, node: Node) -> None:
    arguments = ops.fill_operands(node.attrs.arguments, node.inputs)

    def typed(argument: Any, kind: str) -> Any:
        if kind == "Tensor" and not isinstance(argument, Value):
            return out.call("scalar_tensor.out", argument, into=node.output.type.with_shape(()))
        if kind in _LIST_KINDS and argument is not None:
            return TypedList(_LIST_KINDS[kind], argument)
        return float(argument) if kind == "float" else argument

    overload = node.attrs.overload
    out.call(
        str(_kernel_for(overload)),
        *(typed(arguments[name], kind) for name, kind in _inputs(overload)),
        into=node.outputs,
    )
