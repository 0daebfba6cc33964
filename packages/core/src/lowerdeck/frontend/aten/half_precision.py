"""Imports calls on float16 and bfloat16 as PyTorch computes them: in float32, and rounded once."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from lowerdeck.frontend.aten.registry import CallBuilder
from lowerdeck.ir import Expr, Node, Value, ops
from lowerdeck.ir.inference import selects
from lowerdeck.ir.ops.aten_call import aten_name

_HALF_TYPES = (torch.float16, torch.bfloat16)

_EXACT = (
    ops.cast, ops.abs, ops.neg, ops.floor, ops.ceil, ops.round, ops.argmax, ops.argmin,
)  # fmt: skip
# Targets accumulate these layers in float32 themselves, so constant weights can stay 16-bit.
_LAYERS = {
    "linear", "matmul", "mm", "convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d",
}  # fmt: skip
# Operators that stay `aten` nodes and round intermediate results, apart from pointwise ones.
_ROUNDING_ATEN = {
    "avg_pool2d", "_adaptive_avg_pool2d", "avg_pool3d", "_adaptive_avg_pool3d", "grid_sampler_2d",
    "grid_sampler_3d", "upsample_bilinear2d", "_cdist_forward", "_pdist_forward", "logcumsumexp",
    "_logcumsumexp", "cumprod", "scatter_add", "scatter_reduce",
}  # fmt: skip


def build_rounding_once(
    b: CallBuilder, op: OpOverload, build: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return `build(b, *args, **kwargs)`, which imports one call of `op`, without extra rounding.

    If the nodes that it builds would round an intermediate result to a 16-bit float, the call is
    built again on float32 operands, and its results are cast back. The first attempt's nodes are
    then unused.
    """
    start = len(b.created)
    built = build(b, *args, **kwargs)
    if not any(type.dtype in _HALF_TYPES for type in b.results):
        return built
    arguments, results = pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(built)
    if not all(isinstance(result, Value) for result in results):
        return built
    steps = [node for node in b.created[start:] if _rounds(node)]
    # If the results are constants, the intermediate steps were folded and left no nodes to count.
    is_folded = all(result.is_constant for result in results) and any(map(_is_half, arguments))
    if not is_folded and (not steps or _rounds_once(b, aten_name(op), steps, arguments)):
        return built

    in_float32 = copy.copy(b)
    in_float32.results = [
        replace(type, dtype=torch.float32) if type.dtype in _HALF_TYPES else type
        for type in b.results
    ]
    args, kwargs = pytree.tree_map(lambda argument: _as_float32(b, argument), (args, kwargs))
    precise: Sequence[Value] = pytree.tree_leaves(build(in_float32, *args, **kwargs))
    rounded = [b.cast(new, old.dtype) for new, old in zip(precise, results, strict=True)]
    return rounded[0] if isinstance(built, Value) else rounded


def _is_half(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.dtype in _HALF_TYPES


def _rounds(node: Node) -> bool:
    """Return whether a node, other than a plugin's, rounds its result to a 16-bit float."""
    if not any(map(_is_half, node.outputs)) or selects(node.op) or node.op in _EXACT:
        return False
    if node.op is ops.aten:
        kept = node.attrs.overload
        is_pointwise = kept.namespace == "aten" and torch.Tag.pointwise in kept.tags
        accumulates = dict(node.attrs.arguments).get("accumulate", False)
        return is_pointwise or accumulates or aten_name(kept) in _ROUNDING_ATEN
    return node.op is getattr(ops, node.op.name, None)


def _rounds_once(
    b: CallBuilder, name: str, steps: Sequence[Node], arguments: Sequence[Any]
) -> bool:
    """Return whether a call became one rounding node, whose 16-bit result equals PyTorch's."""
    step, *others = steps
    if others:
        return False
    if name == "mul":
        return all(_is_exact_in(argument, step.output.dtype) for argument in arguments)
    if name in _LAYERS:
        return step.op is not ops.matmul and _is_stored(b, step.inputs[1])
    return name in ("add", "sub")


def _is_stored(b: CallBuilder, weight: Value) -> bool:
    """Return whether a value is a stored tensor. During import, those are not yet constants."""
    while moved := weight.made_by(ops.reshape, ops.transpose):
        weight = moved.inputs[0]
    return weight.producer is None and weight not in b.graph.inputs


def _is_exact_in(argument: Any, dtype: torch.dtype) -> bool:
    """Return whether a factor is exact in a 16-bit type. PyTorch keeps scalars in float32."""
    if isinstance(argument, Value):
        return argument.dtype == dtype or argument.rank > 0
    if isinstance(argument, int | float):
        return torch.tensor(float(argument), dtype=dtype).item() == argument
    return not isinstance(argument, Expr)


def _as_float32(b: CallBuilder, argument: Any) -> Any:
    if isinstance(argument, torch.dtype) and argument in _HALF_TYPES:
        return torch.float32
    return b.cast(argument, torch.float32) if _is_half(argument) else argument
