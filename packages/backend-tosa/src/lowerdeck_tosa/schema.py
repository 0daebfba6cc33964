"""The parts of the TOSA 1.0 file format that Lowerdeck uses, and the limits of its 8K level."""

import enum

import torch

from lowerdeck.backend.flatbuffer import (
    BOOL,
    BYTES,
    I32,
    SHARED_BYTES,
    STRING,
    U32,
    Table,
    Union,
    Vector,
)

IDENTIFIER = b"TOSA"
HEADER_OFFSET = 8
"""The position of the checksum and the `Signature`, which other readers skip."""
VERSION = {"major": 1, "minor": 0, "patch": 0, "is_draft": False}

MAX_RANK = 6
MAX_WINDOW = 8192
"""The largest window size, stride and padding."""
MAX_CONCAT_PARTS = 64
MAX_TENSOR_LIST = 64
"""The most operands or results of a branch or a loop."""
MAX_NESTING = 6
MAX_FILE_BYTES = 2**31 - 1

WITH_NAN_MODE = {"ARGMAX", "CLAMP", "MAX_POOL2D", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN"}
"""The operators with the attribute `nan_mode`. Each is written to propagate NaN, as in PyTorch."""
PROPAGATE_NAN = 1
SINGLE_ROUND = 1
NEAREST = 1
"""The mode of a RESIZE that takes the nearest pixel."""
BILINEAR = 2


class Type(enum.IntEnum):
    """The element type of a tensor in a TOSA file."""

    BOOL = 1
    INT8 = 3
    INT16 = 4
    INT32 = 5
    INT48 = 6
    FP32 = 7
    FP16 = 8


DTYPES = {
    Type.BOOL: torch.bool,
    Type.INT8: torch.int8,
    Type.INT16: torch.int16,
    Type.INT32: torch.int32,
    Type.INT48: torch.int64,
    Type.FP32: torch.float32,
    Type.FP16: torch.float16,
}
# TOSA has no int64, and no unsigned types: a uint8 is stored as an int8 with the same bits.
TYPES = {dtype: type for type, dtype in DTYPES.items()} | {
    torch.int64: Type.INT32,
    torch.uint8: Type.INT8,
}
"""The TOSA type in which each of torch's element types is stored."""

_IN_ORDER_OF_CODES = """
    ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D
    TRANSPOSE_CONV2D CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE
    VARIABLE_READ CONST_SHAPE
"""
CODES = {name: code for code, name in enumerate(_IN_ORDER_OF_CODES.split(), start=1)}

_INTS = Vector(I32)
_NAMES = Vector(STRING)
_AXIS = Table(axis=I32)
_ORDERED_AXIS = Table(axis=I32, nan_mode=U32)
_ORDERED = Table(nan_mode=U32)
_CONV = Table(pad=_INTS, stride=_INTS, dilation=_INTS, local_bound=BOOL, accumulator=U32)
_EMPTY = Table()

_ATTRIBUTES = {
    "ARGMAX": _ORDERED_AXIS,
    "AVG_POOL2D": Table(window=_INTS, stride=_INTS, pad=_INTS, accumulator=U32),
    "CONV2D": _CONV,
    "DEPTHWISE_CONV2D": _CONV,
    "MAX_POOL2D": Table(window=_INTS, stride=_INTS, pad=_INTS, nan_mode=U32),
    "TRANSPOSE_CONV2D": Table(pad=_INTS, stride=_INTS, local_bound=BOOL, accumulator=U32),
    "CLAMP": Table(low=BYTES, high=BYTES, nan_mode=U32),
    "ARITHMETIC_RIGHT_SHIFT": Table(rounds=BOOL),
    "MAXIMUM": _ORDERED,
    "MINIMUM": _ORDERED,
    "REDUCE_ALL": _AXIS,
    "REDUCE_ANY": _AXIS,
    "REDUCE_MAX": _ORDERED_AXIS,
    "REDUCE_MIN": _ORDERED_AXIS,
    "REDUCE_SUM": _AXIS,
    "CONCAT": _AXIS,
    "REVERSE": _AXIS,
    "TRANSPOSE": Table(order=_INTS),
    "RESIZE": Table(mode=U32),
    "COND_IF": Table(if_true=STRING, if_false=STRING),
    "WHILE_LOOP": Table(condition=STRING, body=STRING),
    "RESCALE": Table(
        is_32_bit=BOOL, rounding=U32, per_channel=BOOL, input_unsigned=BOOL, output_unsigned=BOOL
    ),
}

_OPERATOR = Table(
    code=U32,
    attributes=Union({name: _ATTRIBUTES.get(name, _EMPTY) for name in CODES}),
    inputs=_NAMES,
    outputs=_NAMES,
)
_BLOCK = Table(
    name=STRING,
    operators=Vector(_OPERATOR),
    tensors=Vector(Table(name=STRING, shape=_INTS, type=U32, data=SHARED_BYTES)),
    inputs=_NAMES,
    outputs=_NAMES,
    shapes=Vector(Table(name=STRING, rank=U32, data=BYTES)),
)
GRAPH = Table(
    version=Table(major=I32, minor=I32, patch=I32, is_draft=BOOL),
    regions=Vector(Table(name=STRING, blocks=Vector(_BLOCK))),
)
