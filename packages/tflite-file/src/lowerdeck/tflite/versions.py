"""The version of each builtin operator that a call needs.

A runtime refuses a file that asks for a later version than it has. That keeps an old runtime from
misreading a type or an option that it does not know.
"""

from collections.abc import Iterator

import torch

from lowerdeck.ir import TensorType
from lowerdeck.tflite.model import Operator

_INT8 = {torch.int8: 2}
_INT8_AND_INT16 = {torch.int8: 2, torch.int16: 3}
_INT8_AND_LATER_INT16 = {torch.int8: 2, torch.int16: 4}

# The version that added each type of the first operand. Other types have been there from the start.
_BY_TYPE = {
    **dict.fromkeys(("ARG_MAX", "ARG_MIN", "LESS", "LESS_EQUAL", "SUM", "GELU"), _INT8),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "RESIZE_BILINEAR"), _INT8),
    **dict.fromkeys(
        (
            "AVERAGE_POOL_2D", "MAX_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "LOGISTIC", "MEAN",
            "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN", "RELU", "RELU6", "SOFTMAX", "TANH",
        ),
        _INT8_AND_INT16,
    ),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "SLICE"), _INT8_AND_LATER_INT16),
    "ABS": _INT8_AND_INT16 | {torch.int32: 5},
    "ADD": _INT8_AND_INT16 | {torch.int64: 4},
    "BROADCAST_TO": {torch.int8: 3, torch.int16: 3},
    "CONV_2D": {torch.int8: 3, torch.int16: 4},
    "DEPTHWISE_CONV_2D": {torch.int8: 3, torch.int16: 5},
    "DEQUANTIZE": _INT8_AND_INT16 | {torch.float16: 3},
    "DYNAMIC_UPDATE_SLICE": {torch.int16: 4},
    "FULLY_CONNECTED": {torch.int8: 4, torch.int16: 7},
    "GATHER": {torch.int8: 2, torch.bool: 3, torch.int16: 4},
    "LEAKY_RELU": {torch.int16: 2},
    "MUL": {torch.int8: 2, torch.int16: 4, torch.int64: 5},
    "RANGE": {torch.int64: 2},
    "STRIDED_SLICE": {torch.int8: 2, torch.bool: 3},
    "SUB": {torch.int8: 2, torch.int64: 4, torch.int16: 5},
    "TRANSPOSE": {torch.int8: 2, torch.bool: 3, torch.int16: 5},
}  # fmt: skip

# The version that added operands of more than four axes.
_BY_HIGH_RANK = {"PAD": 4, "PADV2": 4, "SLICE": 5, "STRIDED_SLICE": 4, "TRANSPOSE": 4}

# The version that added float data with quantized weights that have a scale for each channel.
_BY_DYNAMIC_QUANTIZATION = {"CONV_2D": 5, "DEPTHWISE_CONV_2D": 6, "FULLY_CONNECTED": 12}

_LEAST = {"BROADCAST_TO": 2, "TRANSPOSE_CONV": 3}


def version_of(operator: Operator) -> int:
    """Return the oldest version of an operator that has the types and options of this call."""
    types = [x.type for x in operator.inputs if x]
    if operator.custom_options is not None or not types:
        return 1
    return max(_versions_of_features(operator, types))


def _versions_of_features(operator: Operator, types: list[TensorType]) -> Iterator[int]:
    name, options, first = operator.name, operator.options, types[0]
    yield _LEAST.get(name, 1)
    yield _BY_TYPE.get(name, {}).get(first.dtype, 1)
    if first.rank > 4:
        yield _BY_HIGH_RANK.get(name, 1)
    if name in _BY_DYNAMIC_QUANTIZATION and types[1].quant and not first.quant:
        yield _BY_DYNAMIC_QUANTIZATION[name]
    match name:
        case "CAST":
            both = {first.dtype, operator.outputs[0].type.dtype}
            yield 5 if torch.float16 in both else 3 if torch.int8 in both else 1
        case "CONV_2D" if first.shape[3] != types[1].shape[3]:
            yield 6
        case "DEPTHWISE_CONV_2D" if max(options["dilation_h"], options["dilation_w"]) > 1:
            yield 2
        case "FULLY_CONNECTED" if options["keep_rank"]:
            yield 5
        case "MUL" if first.quant and types[1].quant and (y := operator.outputs[0].type.quant):
            yield 3 if first.quant.scale * types[1].quant.scale >= y.scale else 1
        case "QUANTIZE" if operator.outputs[0].type.dtype == torch.int16:
            yield 2
        case "RESIZE_BILINEAR" if options["half_pixel_centers"]:
            yield 3
