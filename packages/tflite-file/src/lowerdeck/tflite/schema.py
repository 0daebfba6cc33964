"""The parts of the `.tflite` schema that Lowerdeck writes and reads, declared as data."""

import enum
from typing import NamedTuple

import torch

from lowerdeck.backend.flatbuffer import (
    ALIGNED_BYTES,
    BOOL,
    BYTES,
    F32,
    I8,
    I32,
    I64,
    STRING,
    U32,
    Table,
    Union,
    Vector,
)

IDENTIFIER = b"TFL3"
VERSION = 3
CHECKSUM_OFFSET = 8
"""The checksum follows the identifier, where no table refers to it."""

CUSTOM_CODE = 32
LARGEST_BYTE_CODE = 127
"""Old runtimes read an operator's code from one byte, which holds this for all greater codes."""
OFFLINE_PLAN = "OfflineMemoryAllocation"
"""The metadata entry that gives tensors their offsets in TensorFlow Lite Micro's arena."""

TYPES = {
    torch.float32: 0, torch.float16: 1, torch.int32: 2, torch.uint8: 3, torch.int64: 4,
    torch.bool: 6, torch.int16: 7, torch.complex64: 8, torch.int8: 9, torch.float64: 10,
    torch.uint32: 15, torch.uint16: 16, torch.bfloat16: 18,
}  # fmt: skip
DTYPES = {code: dtype for dtype, code in TYPES.items()}
RESOURCE_TYPE, INT4_TYPE = 13, 17


class Padding(enum.IntEnum):
    """How a convolution or a pool pads its input."""

    SAME = 0
    VALID = 1


class Activation(enum.IntEnum):
    """The clamp that an operator applies to its own result."""

    NONE = 0
    RELU = 1
    RELU_N1_TO_1 = 2
    RELU6 = 3


_WINDOW = {"padding": I8, "stride_w": I32, "stride_h": I32}
_DILATION = {"dilation_w": I32, "dilation_h": I32}

# Each table of options has its tag in the union of all options.
_OPTIONS = {
    "conv": (1, Table(**_WINDOW, activation=I8, **_DILATION)),
    "depthwise": (2, Table(**_WINDOW, depth_multiplier=I32, activation=I8, **_DILATION)),
    "pool": (5, Table(**_WINDOW, window_w=I32, window_h=I32, activation=I8)),
    "dense": (8, Table(activation=I8, weights_format=I8, keep_rank=BOOL, asymmetric_inputs=BOOL)),
    "softmax": (9, Table(beta=F32)),
    "concatenation": (10, Table(axis=I32)),
    "add": (11, Table(activation=I8, power_of_two_scales=BOOL)),
    "resize": (15, Table(height=None, width=None, align_corners=BOOL, half_pixel_centers=BOOL)),
    "mul": (21, Table(activation=I8)),
    "gather": (23, Table(axis=I32)),
    "reducer": (27, Table(keep_rank=BOOL)),
    "sub": (28, Table(activation=I8, power_of_two_scales=BOOL)),
    "div": (29, Table(activation=I8)),
    "strided_slice": (32, Table(begin_mask=I32, end_mask=I32)),
    "arg_max": (40, Table(output_type=I8)),
    "transpose_conv": (49, Table(**_WINDOW)),
    "shape": (55, Table(output_type=I8)),
    "arg_min": (57, Table(output_type=I8)),
    "leaky_relu": (75, Table(alpha=F32)),
    "if": (92, Table(then_subgraph=I32, else_subgraph=I32)),
    "while": (93, Table(condition_subgraph=I32, body_subgraph=I32)),
    "matmul": (101, Table(transpose_left=BOOL, transpose_right=BOOL)),
    "cumsum": (102, Table(exclusive=BOOL, reverse=BOOL)),
    "call_once": (103, Table(subgraph=I32)),
    "var_handle": (111, Table(container=STRING, shared_name=STRING)),
    "gelu": (116, Table(approximate=BOOL)),
}
_OPTIONS_BY_TAG = {tag: (name, table) for name, (tag, table) in _OPTIONS.items()}


class Builtin(NamedTuple):
    """The code of a builtin operator, and the name of its table of options, if it has one."""

    code: int
    options: str = ""


BUILTINS = {
    "ADD": Builtin(0, "add"),
    "AVERAGE_POOL_2D": Builtin(1, "pool"),
    "CONCATENATION": Builtin(2, "concatenation"),
    "CONV_2D": Builtin(3, "conv"),
    "DEPTHWISE_CONV_2D": Builtin(4, "depthwise"),
    "DEQUANTIZE": Builtin(6),
    "EMBEDDING_LOOKUP": Builtin(7),
    "FLOOR": Builtin(8),
    "FULLY_CONNECTED": Builtin(9, "dense"),
    "LOGISTIC": Builtin(14),
    "MAX_POOL_2D": Builtin(17, "pool"),
    "MUL": Builtin(18, "mul"),
    "RELU": Builtin(19),
    "RELU6": Builtin(21),
    "RESHAPE": Builtin(22),
    "RESIZE_BILINEAR": Builtin(23, "resize"),
    "SOFTMAX": Builtin(25, "softmax"),
    "TANH": Builtin(28),
    "PAD": Builtin(34),
    "GATHER": Builtin(36, "gather"),
    "TRANSPOSE": Builtin(39),
    "MEAN": Builtin(40, "reducer"),
    "SUB": Builtin(41, "sub"),
    "DIV": Builtin(42, "div"),
    "STRIDED_SLICE": Builtin(45, "strided_slice"),
    "EXP": Builtin(47),
    "TOPK_V2": Builtin(48),
    "LOG_SOFTMAX": Builtin(50),
    "CAST": Builtin(53),
    "PRELU": Builtin(54),
    "MAXIMUM": Builtin(55),
    "ARG_MAX": Builtin(56, "arg_max"),
    "MINIMUM": Builtin(57),
    "LESS": Builtin(58),
    "NEG": Builtin(59),
    "PADV2": Builtin(60),
    "LESS_EQUAL": Builtin(63),
    "SLICE": Builtin(65),
    "SIN": Builtin(66),
    "TRANSPOSE_CONV": Builtin(67, "transpose_conv"),
    "EQUAL": Builtin(71),
    "NOT_EQUAL": Builtin(72),
    "LOG": Builtin(73),
    "SUM": Builtin(74, "reducer"),
    "SQRT": Builtin(75),
    "RSQRT": Builtin(76),
    "SHAPE": Builtin(77, "shape"),
    "POW": Builtin(78),
    "ARG_MIN": Builtin(79, "arg_min"),
    "REDUCE_MAX": Builtin(82, "reducer"),
    "LOGICAL_OR": Builtin(84),
    "LOGICAL_AND": Builtin(86),
    "LOGICAL_NOT": Builtin(87),
    "REDUCE_MIN": Builtin(89, "reducer"),
    "FLOOR_DIV": Builtin(90),
    "REDUCE_ANY": Builtin(91, "reducer"),
    "SQUARE": Builtin(92),
    "FLOOR_MOD": Builtin(95),
    "RANGE": Builtin(96),
    "LEAKY_RELU": Builtin(98, "leaky_relu"),
    "ABS": Builtin(101),
    "CEIL": Builtin(104),
    "COS": Builtin(108),
    "ELU": Builtin(111),
    "QUANTIZE": Builtin(114),
    "ROUND": Builtin(116),
    "HARD_SWISH": Builtin(117),
    "IF": Builtin(118, "if"),
    "WHILE": Builtin(119, "while"),
    "SELECT_V2": Builtin(123),
    "BATCH_MATMUL": Builtin(126, "matmul"),
    "CUMSUM": Builtin(128, "cumsum"),
    "CALL_ONCE": Builtin(129, "call_once"),
    "BROADCAST_TO": Builtin(130),
    "REDUCE_ALL": Builtin(140, "reducer"),
    "VAR_HANDLE": Builtin(142, "var_handle"),
    "READ_VARIABLE": Builtin(143),
    "ASSIGN_VARIABLE": Builtin(144),
    "GELU": Builtin(150, "gelu"),
    "DYNAMIC_UPDATE_SLICE": Builtin(151),
}
"""The builtin operators that Lowerdeck emits, by their names in the format."""
BUILTIN_NAMES = {each.code: name for name, each in BUILTINS.items()}

_BLOCKS = Table(scales=I32, zero_points=I32, block_size=I32)
_QUANTIZATION = Table(
    min=None,
    max=None,
    scales=Vector(F32),
    zero_points=Vector(I64),
    details=Union({"custom": None, "blocks": _BLOCKS, "multi_axis": None}),
    axis=I32,
)
_TENSOR = Table(
    shape=Vector(I32),
    type=I8,
    buffer=U32,
    name=STRING,
    quantization=_QUANTIZATION,
    is_variable=None,
    sparsity=None,
    shape_signature=Vector(I32),
    has_rank=BOOL,
)
_OPERATOR = Table(
    code=U32,
    inputs=Vector(I32),
    outputs=Vector(I32),
    # A file from another tool may have options of any tag, which are then not read.
    options=Union(dict(_OPTIONS_BY_TAG.get(tag, (str(tag), None)) for tag in range(1, 256))),
    custom_options=BYTES,
)
_SUBGRAPH = Table(
    tensors=Vector(_TENSOR),
    inputs=Vector(I32),
    outputs=Vector(I32),
    operators=Vector(_OPERATOR),
    name=STRING,
)
_PORTS = Vector(Table(name=STRING, tensor=U32))

MODEL = Table(
    version=U32,
    codes=Vector(Table(byte_code=I8, custom_name=STRING, version=I32, code=I32)),
    subgraphs=Vector(_SUBGRAPH),
    description=STRING,
    buffers=Vector(Table(data=ALIGNED_BYTES)),
    metadata_buffers=None,
    metadata=Vector(Table(name=STRING, buffer=U32)),
    signatures=Vector(Table(inputs=_PORTS, outputs=_PORTS, name=STRING, tag=None, subgraph=U32)),
)
