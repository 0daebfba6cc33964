"""Sums, means, extremes, variances and vector norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aten.registry import CallBuilder, axis_of, converts, decline_unless
from lowerdeck.frontend.symbolic.data_sizes import require_not_empty
from lowerdeck.ir import Op, Value, dims, ops

Axes = int | Sequence[int] | None

_MOST_DIFFERENCES = 1 << 22
"""A `cdist` with more pairwise differences than this is left to a kernel, to save memory."""


def _axes(x: Value, axes: Axes) -> tuple[int, ...]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return tuple(sorted({axis_of(x, axis) for axis in listed})) if x.rank else ()


def reduce(b: CallBuilder, op: Op, x: Value, axes: Axes) -> Value:
    """Apply a reduction that keeps its axes. None or an empty list means all axes."""
    return b.apply(op, x, axes=_axes(x, axes)) if x.rank else x


def _require_elements(b: CallBuilder, x: Value, axes: Axes) -> None:
    """Fail the call, as PyTorch does, if an extreme is taken of a selection that is empty."""
    count = dims.product(x.shape[axis] for axis in _axes(x, axes))
    require_not_empty(b, count, f"`{b.origin.op}` needs at least one element, but got none")


def _as_result(b: CallBuilder, reduced: Value) -> Value:
    return b.reshape(reduced, b.result.shape)


def _register_plain(op: Op, *names: str) -> None:
    @converts(*names)
    def plain(b: CallBuilder, x: Value, axes: Axes = None, *options: Any, **_: Any) -> Value:
        if op in (ops.amax, ops.amin):
            _require_elements(b, x, axes)
        return _as_result(b, reduce(b, op, b.promote(x), axes))


def _register_logical(op: Op, name: str) -> None:
    @converts(name)
    def logical(b: CallBuilder, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
        truth = b.cast(x, torch.bool)
        # Unlike other reductions, these take an empty list to mean no axes.
        return b.promote(truth if axes == [] else _as_result(b, reduce(b, op, truth, axes)))


def _register_extreme(name: str, value_op: Op, index_op: Op) -> None:
    @converts(f"arg{name}")
    def index(b: CallBuilder, x: Value, axis: int | None, keepdim: bool) -> Value:
        x = b.cast(x, torch.uint8) if x.dtype == torch.bool else x
        if axis is None or not x.rank:
            x, axis = b.flatten(x), 0
        _require_elements(b, x, axis)
        return _as_result(b, reduce(b, index_op, x, axis))

    @converts(f"{name}.dim")
    def value_and_index(b: CallBuilder, x: Value, axis: int, keepdim: bool) -> tuple[Value, Value]:
        return _as_result(b, reduce(b, value_op, x, axis)), index(b, x, axis, keepdim)


_register_plain(ops.sum, "sum")
_register_plain(ops.mean, "mean")
_register_plain(ops.amax, "amax", "max.default")
_register_plain(ops.amin, "amin", "min.default")
_register_logical(ops.amax, "any")
_register_logical(ops.amin, "all")
_register_extreme("max", ops.amax, ops.argmax)
_register_extreme("min", ops.amin, ops.argmin)


@converts("cumsum")
def cumsum(b: CallBuilder, x: Value, axis: int, dtype: torch.dtype | None) -> Value:
    return b.cumsum(b.promote(x), axis=axis_of(x, axis)) if x.rank else b.promote(x)


def moments(b: CallBuilder, x: Value, axes: Axes) -> tuple[Value, Value]:
    """Return the mean and the biased variance."""
    mean = reduce(b, ops.mean, x, axes)
    centered = b.sub(x, mean)
    return mean, reduce(b, ops.mean, b.mul(centered, centered), axes)


@converts("var_mean.correction")
def var_mean(
    b: CallBuilder, x: Value, axes: Axes, correction: float | None, keepdim: bool
) -> tuple[Value, Value]:
    decline_unless(not x.dtype.is_complex)
    mean, variance = moments(b, x, axes)
    count = b.tensor(dims.product(x.shape[axis] for axis in _axes(x, axes)), x.dtype)
    if correction != 0:
        degrees_of_freedom = b.clamp(b.sub(count, 1 if correction is None else correction), low=0.0)
        variance = b.mul(variance, b.div(count, degrees_of_freedom))
    return _as_result(b, variance), _as_result(b, mean)


@converts("var.correction")
def var(b: CallBuilder, x: Value, axes: Axes, correction: float | None, keepdim: bool) -> Value:
    return var_mean(b, x, axes, correction, keepdim)[0]


@converts("std.correction")
def std(b: CallBuilder, x: Value, axes: Axes, correction: float | None, keepdim: bool) -> Value:
    return b.sqrt(var(b, x, axes, correction, keepdim))


@converts("linalg_vector_norm", "norm.Scalar", "norm.ScalarOpt_dim")
def vector_norm(
    b: CallBuilder, x: Value, order: float | None, axes: Axes = None, *options: Any, **_: Any
) -> Value:
    decline_unless(not x.dtype.is_complex)
    x = b.promote(x)
    if order is None or order == 2:
        norm = b.sqrt(reduce(b, ops.sum, b.mul(x, x), axes))
    elif order == 0:
        norm = reduce(b, ops.sum, b.promote(b.not_equal(x, 0)), axes)
    elif math.isinf(order):
        norm = reduce(b, ops.amax if order > 0 else ops.amin, b.abs(x), axes)
    else:
        norm = b.pow(reduce(b, ops.sum, b.pow(b.abs(x), order), axes), 1 / order)
    return _as_result(b, norm)


@converts("dist")
def distance(b: CallBuilder, x: Value, y: Value, order: float) -> Value:
    decline_unless(not x.dtype.is_complex and not y.dtype.is_complex)
    return vector_norm(b, b.sub(b.promote(x), b.promote(y)), order)


@converts("_cdist_forward")
def distances(b: CallBuilder, x: Value, y: Value, order: float, mode: int | None) -> Value:
    decline_unless(0 < b.result.max_elements * x.type.max_shape[-1] <= _MOST_DIFFERENCES)
    differences = b.sub(b.unsqueeze(x, x.rank - 1), b.unsqueeze(y, y.rank - 2))
    return vector_norm(b, differences, order, -1)


@converts("logsumexp")
def logsumexp(b: CallBuilder, x: Value, axes: Axes, keepdim: bool) -> Value:
    decline_unless(b.result.dtype.is_floating_point and 0 not in x.shape)
    x, largest = b.promote(x), torch.finfo(b.result.dtype).max
    # Subtracting an infinite maximum from itself would give NaN.
    peak = b.clamp(reduce(b, ops.amax, x, axes), -largest, largest)
    return _as_result(b, b.add(b.log(reduce(b, ops.sum, b.exp(b.sub(x, peak)), axes)), peak))
