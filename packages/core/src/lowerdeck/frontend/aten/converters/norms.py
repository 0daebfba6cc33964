"""Normalization layers."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck.frontend.aten.converters.reductions import moments
from lowerdeck.frontend.aten.registry import CallBuilder, converts
from lowerdeck.ir import Dim, Value


def _per_channel(b: CallBuilder, parameter: Value, rank: int) -> Value:
    return b.reshape(b.promote(parameter), (1, parameter.shape[0], *[1] * (rank - 2)))


def _affine(b: CallBuilder, x: Value, weight: Value | None, bias: Value | None) -> Value:
    x = b.mul(x, _per_channel(b, weight, x.rank)) if weight else x
    return b.add(x, _per_channel(b, bias, x.rank)) if bias else x


def _standardize(b: CallBuilder, x: Value, axes: Sequence[int], eps: float) -> Value:
    mean, variance = moments(b, x, axes)
    return b.mul(b.sub(x, mean), b.rsqrt(b.add(variance, eps)))


@converts("batch_norm")
def batch_norm(
    b: CallBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    *unused: Any,
) -> Value:
    if mean is None or variance is None:
        return _affine(b, _standardize(b, x, [0, *range(2, x.rank)], eps), weight, bias)
    # This is a plain scale and shift, which `simplify` folds into the preceding layer.
    scale = b.rsqrt(b.add(variance, eps))
    scale = b.mul(scale, weight) if weight else scale
    shift = b.mul(mean, scale)
    return _affine(b, x, scale, b.sub(bias, shift) if bias else b.neg(shift))


@converts("_native_batch_norm_legit_no_training")
def native_batch_norm(
    b: CallBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Sequence[Value]:
    saved_for_training = [b.full(type.shape, 0, type.dtype) for type in b.results[1:]]
    return batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps), *saved_for_training


@converts("instance_norm")
def instance_norm(
    b: CallBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    use_input_stats: bool,
    momentum: float,
    eps: float,
    *unused: Any,
) -> Value:
    if use_input_stats:
        return _affine(b, _standardize(b, x, range(2, x.rank), eps), weight, bias)
    return batch_norm(b, x, weight, bias, mean, variance, False, momentum, eps)


@converts("group_norm")
def group_norm(
    b: CallBuilder,
    x: Value,
    groups: int,
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *unused: Any,
) -> Value:
    grouped = b.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return _affine(
        b, b.reshape(_standardize(b, grouped, range(2, grouped.rank), eps), x.shape), weight, bias
    )


@converts("native_group_norm")
def native_group_norm(
    b: CallBuilder,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    area: Dim,
    groups: int,
    eps: float,
) -> Sequence[Value]:
    grouped = b.reshape(x, (batch, groups, channels // groups * area))
    return group_norm(b, x, groups, weight, bias, eps), *_statistics(b, grouped, eps)


def _statistics(b: CallBuilder, rows: Value, eps: float) -> Sequence[Value]:
    """Return each row's mean and inverse deviation, which the `native_` operators also return."""
    mean, variance = moments(b, b.cast(rows, b.results[1].dtype), -1)
    return [b.reshape(value, b.results[1].shape) for value in (mean, b.rsqrt(b.add(variance, eps)))]


def _row_parameter(b: CallBuilder, parameter: Value | None, rows: Value, default: float) -> Value:
    if parameter:
        return b.flatten(b.promote(parameter))
    return b.full(rows.shape[-1:], default, rows.dtype)


@converts("layer_norm")
def layer_norm(
    b: CallBuilder,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: float,
    *unused: Any,
) -> Value:
    rows = b.flatten(b.promote(x), x.rank - len(shape))
    normed = b.layer_norm(
        rows, _row_parameter(b, weight, rows, 1), _row_parameter(b, bias, rows, 0), eps=eps
    )
    return b.reshape(normed, x.shape)


@converts("native_layer_norm")
def native_layer_norm(
    b: CallBuilder,
    x: Value,
    shape: Sequence[Dim],
    weight: Value | None,
    bias: Value | None,
    eps: float,
) -> Sequence[Value]:
    normed = layer_norm(b, x, shape, weight, bias, eps)
    return normed, *_statistics(b, b.flatten(x, x.rank - len(shape)), eps)


@converts("rms_norm")
def rms_norm(
    b: CallBuilder, x: Value, shape: Sequence[Dim], weight: Value | None, eps: float | None
) -> Value:
    rows = b.flatten(b.promote(x), x.rank - len(shape))
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if eps is None else eps
    return b.reshape(b.rms_norm(rows, _row_parameter(b, weight, rows, 1), eps=eps), x.shape)
