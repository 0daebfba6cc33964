"""Dense layers, norms and attention."""

from typing import Any

import torch
import torch.nn.functional as F

from lowerdeck.ir import dims
from lowerdeck.ir.graph import Node
from lowerdeck.ir.op import operator, require
from lowerdeck.ir.ops.elementwise import broadcast_shapes
from lowerdeck.ir.ops.spatial import conv, conv_transpose
from lowerdeck.ir.types import TensorType


def _row_length(node: Node) -> int:
    return node.inputs[0].type.max_shape[-1]


def _linear_type(x: TensorType, weight: TensorType, bias: TensorType) -> TensorType:
    require(x.dtype == weight.dtype == bias.dtype, "the operands differ in type")
    require(
        weight.rank == 2 and dims.may_equal(x.shape[-1], weight.shape[1]),
        "the weight does not match the input",
    )
    require(
        bias.rank == 1 and dims.may_equal(bias.shape[0], weight.shape[0]),
        "the bias does not match the weight",
    )
    return x.with_shape((*x.shape[:-1], weight.shape[0]))


@operator(_linear_type, steps_per_element=_row_length)
def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """A dense layer on the last axis, with weights [outputs, inputs]."""
    return F.linear(x, weight, bias)


LAYERS = (conv, conv_transpose, linear)
"""The operators whose operands are an input, weights and a bias."""


def _matmul_type(a: TensorType, b: TensorType, *, transpose_b: bool) -> TensorType:
    require(a.dtype == b.dtype and a.rank >= 2, "the operands are not matrices of one type")
    depth, columns = b.shape[:-3:-1] if transpose_b else b.shape[-2:]
    require(dims.may_equal(a.shape[-1], depth), "the inner sizes differ")
    return a.with_shape((*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], columns))


@operator(_matmul_type, steps_per_element=_row_length)
def matmul(a: torch.Tensor, b: torch.Tensor, *, transpose_b: bool) -> torch.Tensor:
    """Matrix product of operands of one rank, whose batch axes broadcast."""
    return a @ (b.mT if transpose_b else b)


def _row_type(x: TensorType, *parameters: TensorType, **attrs: Any) -> TensorType:
    require(x.rank >= 1, "it has no last axis")
    for parameter in parameters:
        require(parameter == x.with_shape(x.shape[-1:]), "a parameter does not match the last axis")
    return x


@operator(_row_type, steps_per_element=lambda node: 4)
def softmax(x: torch.Tensor) -> torch.Tensor:
    """Softmax along the last axis."""
    return x.softmax(-1)


@operator(_row_type, steps_per_element=lambda node: 4)
def log_softmax(x: torch.Tensor) -> torch.Tensor:
    """Logarithm of the softmax along the last axis."""
    return x.log_softmax(-1)


@operator(_row_type, steps_per_element=lambda node: 6)
def layer_norm(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, *, eps: float
) -> torch.Tensor:
    """Layer norm along the last axis."""
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@operator(_row_type, steps_per_element=lambda node: 4)
def rms_norm(x: torch.Tensor, weight: torch.Tensor, *, eps: float) -> torch.Tensor:
    """RMS norm along the last axis."""
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def _attention_type(
    query: TensorType, key: TensorType, value: TensorType, *mask: TensorType, **attrs: Any
) -> TensorType:
    require(query.rank >= 3, "the operands have no axis of heads")
    require(all(other.rank == query.rank for other in (key, value, *mask)), "the ranks differ")
    batch = broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
    return query.with_shape((*batch, *query.shape[-3:-1], value.shape[-1]))


@operator(_attention_type, steps_per_element=lambda node: 2 * node.inputs[1].type.max_shape[-2])
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    *,
    scale: float,
    causal: bool,
) -> torch.Tensor:
    """Scaled dot-product attention: masked, causal or grouped-query.

    Operands are [*batch, heads, positions, depth], and consecutive query heads may share a key and
    value head. A mask is boolean or additive. A query whose keys are all masked gives zeros.
    """
    return F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
    )
