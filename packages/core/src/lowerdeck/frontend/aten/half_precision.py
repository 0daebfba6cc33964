"""Imports calls on float16 and bfloat16 as PyTorch computes them: in float32, and rounded once."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from lowerdeck.frontend.aten.registry import CallBuilder
from lowerdeck.ir import Expr, Node, Value, ops, selects

_NARROW_FLOATS = (torch.float16, torch.bfloat16)

_EXACT = (
    ops.cast, ops.abs, ops.neg, ops.floor, ops.ceil, ops.round, ops.argmax, ops.argmin,
)  # fmt: skip
# Targets accumulate these in float32 themselves, so their constant weights can stay narrow.
_LAYERS = {
    "linear", "matmul", "mm", "convolution", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d",
}  # fmt: skip
# Operators without a converter, beside the pointwise ones, whose kernels or rewrites take steps.
_KEPT_WITH_STEPS = {
    "avg_pool2d", "_adaptive_avg_pool2d", "avg_pool3d", "_adaptive_avg_pool3d", "grid_sampler_2d",
    "grid_sampler_3d", "upsample_bilinear2d", "_cdist_forward", "_pdist_forward", "logcumsumexp",
    "_logcumsumexp", "cumprod", "scatter_add", "scatter_reduce",
}  # fmt: skip


def build_rounding_once(
    b: CallBuilder, op: OpOverload, build: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `build(b, *args, **kwargs)`, which gives the values of one call of `op`.

    If that would round to a 16-bit float on the way to a result, the call is built again on
    float32 operands, and its results are cast back. Nothing reads the first attempt then.
    """
    start = len(b.created)
    built = build(b, *args, **kwargs)
    if not any(type.dtype in _NARROW_FLOATS for type in b.results):
        return built
    arguments, results = pytree.tree_leaves((args, kwargs)), pytree.tree_leaves(built)
    if not all(isinstance(result, Value) for result in results):
        return built
    steps = [node for node in b.created[start:] if _rounds(node)]
    # The steps that led to a constant were folded, and left no nodes to count.
    is_folded = all(result.is_constant for result in results) and any(map(_is_narrow, arguments))
    if not is_folded and (not steps or _rounds_once(b, _name(op), steps, arguments)):
        return built

    wide = copy.copy(b)
    wide.results = [
        replace(type, dtype=torch.float32) if type.dtype in _NARROW_FLOATS else type
        for type in b.results
    ]
    args, kwargs = pytree.tree_map(lambda argument: _widened(b, argument), (args, kwargs))
    precise: Sequence[Value] = pytree.tree_leaves(build(wide, *args, **kwargs))
    rounded = [b.cast(new, old.dtype) for new, old in zip(precise, results, strict=True)]
    return rounded[0] if isinstance(built, Value) else rounded


def _name(op: OpOverload) -> str:
    return op._schema.name.removeprefix("aten::")


def _is_narrow(argument: Any) -> bool:
    return isinstance(argument, Value) and argument.dtype in _NARROW_FLOATS


def _rounds(node: Node) -> bool:
    """Whether a node rounds its result to a 16-bit float. A plugin's operator keeps its types."""
    if not any(map(_is_narrow, node.outputs)) or selects(node.op) or node.op in _EXACT:
        return False
    if node.op is ops.aten:
        kept = node.attrs.overload
        is_pointwise = kept.namespace == "aten" and torch.Tag.pointwise in kept.tags
        accumulates = dict(node.attrs.arguments).get("accumulate", False)
        return is_pointwise or accumulates or _name(kept) in _KEPT_WITH_STEPS
    return node.op is getattr(ops, node.op.name, None)


def _rounds_once(
    b: CallBuilder, name: str, steps: Sequence[Node], arguments: Sequence[Any]
) -> bool:
    """Whether a call became one node that gives in its narrow type what PyTorch gives."""
    step, *others = steps
    if others:
        return False
    if name == "mul":
        return all(_is_exact_in(argument, step.output.dtype) for argument in arguments)
    if name in _LAYERS:
        return step.op is not ops.matmul and _is_stored(b, step.inputs[1])
    return name in ("add", "sub")


def _is_stored(b: CallBuilder, weight: Value) -> bool:
    """Whether a value is one of the model's own tensors. During import none is a constant yet."""
    while moved := weight.made_by(ops.reshape, ops.transpose):
        weight = moved.inputs[0]
    return weight.producer is None and weight not in b.graph.inputs


def _is_exact_in(argument: Any, dtype: torch.dtype) -> bool:
    """Whether a factor keeps its value in a narrow type. PyTorch keeps a scalar one in float32."""
    if isinstance(argument, Value):
        return argument.dtype == dtype or argument.rank > 0
    if isinstance(argument, int | float):
        return torch.tensor(float(argument), dtype=dtype).item() == argument
    return not isinstance(argument, Expr)


def _widened(b: CallBuilder, argument: Any) -> Any:
    if isinstance(argument, torch.dtype) and argument in _NARROW_FLOATS:
        return torch.float32
    return b.cast(argument, torch.float32) if _is_narrow(argument) else argument
