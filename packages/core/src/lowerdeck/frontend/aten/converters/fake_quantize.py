"""PyTorch's `fake_quantize` operators, which stay whole until their scales are known constants."""

from typing import Any

import torch

from lowerdeck.frontend.aten.registry import CallBuilder, converts
from lowerdeck.ir import Value

_aten = torch.ops.aten


@converts("fake_quantize_per_tensor_affine")
def per_tensor(b: CallBuilder, x: Value, scale: Any, *others: Any) -> Value:
    overloads = _aten.fake_quantize_per_tensor_affine
    overload = overloads.tensor_qparams if isinstance(scale, Value) else overloads.default
    return b.keep(overload, x, scale, *others)[0]


@converts("fake_quantize_per_channel_affine")
def per_channel(b: CallBuilder, *arguments: Any) -> Value:
    return b.keep(_aten.fake_quantize_per_channel_affine.default, *arguments)[0]
