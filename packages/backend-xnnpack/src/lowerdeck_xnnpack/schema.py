"""The graph format of ExecuTorch's XNNPACK delegate, `XN01`."""

import struct

import torch

from lowerdeck.backend.flatbuffer import F32, I16, I32, STRING, U32, U64, Table, Union, Vector

DELEGATE_ID = "XnnpackBackend"
IDENTIFIER = b"XN01"

HEADER = struct.Struct("<4x4sHIIIQ")
"""The magic, the header's size, and the offset and size of the graph and of inline constants."""
HEADER_MAGIC = b"XH00"
ALIGNMENT = 16
"""The alignment of the graph, and of each inline constant, within a payload."""

MAX_EXTERNAL_VALUES = 4096
MAX_RANK = 6
MAX_CONCAT_INPUTS = 5

INTERNAL = 0xFFFFFFFF
DATATYPES = {torch.float32: 1, torch.float16: 2, torch.int32: 12}
QUANTIZED_DATATYPES = {
    ("per_tensor", torch.int8, 8): 3,
    ("per_tensor", torch.uint8, 8): 4,
    ("per_channel", torch.int8, 8): 6,
    ("per_channel", torch.int32, 32): 7,
    ("dynamic", torch.int8, 8): 9,
    ("per_block", torch.int8, 4): 10,
}

# Flags of values.
IS_INPUT, IS_OUTPUT = 1, 2
# Flags of nodes.
TRANSPOSE_B = 1
ALIGN_CORNERS = 8
KEEP_AXES = 0x40


def _uint_table(names: str) -> Table:
    """Return a table whose fields, named in one string, are all unsigned 32-bit integers."""
    return Table(**dict.fromkeys(names.split(), U32))


_UNARY = _uint_table("input output flags")
_BINARY = _uint_table("left right output flags")
_CONCAT = _uint_table("axis input1 input2 input3 input4 output flags input5")
_PADDING = "pad_top pad_right pad_bottom pad_left"
_WINDOW = (
    f"{_PADDING} window_height window_width stride_height stride_width dilation_height "
    "dilation_width"
)
_POOL = _uint_table(f"{_WINDOW} input output flags")
_CONV = _uint_table(
    f"{_WINDOW} group_inputs group_outputs groups extra_height extra_width input filter bias "
    "output flags"
)
_WITH_PARAMETER = Table(parameter=F32, input=U32, output=U32, flags=U32)

# The kinds of nodes, in the order of their union tags.
NODES = {
    "add": _BINARY,
    "fully_connected": _uint_table("input filter bias output flags"),
    "softmax": _UNARY,
    "sigmoid": _UNARY,
    "transpose": Table(rank=U32, order=Vector(U32), input=U32, output=U32),
    "clamp": _UNARY,
    "conv": _CONV,
    "divide": _BINARY,
    "resize_bilinear": _uint_table("height width input output flags"),
    "pad": Table(before=Vector(U32), after=Vector(U32), value=F32, input=U32, output=U32),
    "average_pool": _POOL,
    "minimum": _BINARY,
    "depthwise_conv": _CONV,
    "max_pool": _POOL,
    "multiply": _BINARY,
    "subtract": _BINARY,
    "floor": _UNARY,
    "convert": _UNARY,
    "global_average_pool": _UNARY,
    "reshape": Table(rank=U32, shape=Vector(U32), input=U32, output=U32),
    "argmax_pool": _uint_table(f"{_PADDING} window_height window_width input output indices flags"),
    "square_root": _UNARY,
    "ceiling": _UNARY,
    "hardswish": _UNARY,
    "leaky_relu": _WITH_PARAMETER,
    "maximum": _BINARY,
    "negate": _UNARY,
    "square": _UNARY,
    "elu": _WITH_PARAMETER,
    "abs": _UNARY,
    "prelu": _BINARY,
    "concat2": _CONCAT,
    "concat3": _CONCAT,
    "concat4": _CONCAT,
    "slice": Table(rank=U32, offsets=Vector(U32), sizes=Vector(U32), input=U32, output=U32),
    "attention": None,  # The runtime refuses it at load.
    "batch_matmul": _BINARY,
    "concat5": _CONCAT,
    "conv_transpose": _CONV,
    "reciprocal_square_root": _UNARY,
    "log": _UNARY,
    "gelu": _UNARY,
    "tanh": _UNARY,
    "exp": _UNARY,
    "sin": _UNARY,
    "copy": _UNARY,
    "cos": _UNARY,
}

OPERAND_FIELDS = ("left", "right", "input", "input1", "input2", "input3", "input4", "input5")
"""The fields of nodes that name a value to read, other than a layer's filter and bias."""
PACKED_FIELDS = {
    **dict.fromkeys(
        ("fully_connected", "conv", "depthwise_conv", "conv_transpose"), ("filter", "bias")
    ),
    "batch_matmul": ("right",),
}
"""For each kind of node, the operands that XNNPACK copies to its own layout if they are constant.
"""

_TENSOR = Table(
    datatype=I16, rank=U32, shape=Vector(U32), constant=U32, external_id=U32, flags=U32, id=U32
)
_QUANTIZED = Table(
    tensor=_TENSOR,
    parameters=Union(
        {
            "per_channel": Table(scales=Vector(F32), axis=I32),
            "per_tensor": Table(scale=F32, zero_point=I32),
            "dynamic": Table(shared_axes=I32),
            "per_block": Table(
                scales=Vector(F32), axis=I32, block=I32, unused=None, constant=U32, count=U32
            ),
        }
    ),
)
GRAPH = Table(
    version=STRING,
    nodes=Vector(Table(node=Union(NODES), debug_handle=U32, limits=Table(low=F32, high=F32))),
    values=Vector(Table(value=Union({"tensor": _TENSOR, "quantized": _QUANTIZED}))),
    external_count=U32,
    inputs=Vector(U32),
    outputs=Vector(U32),
    inline_constants=None,
    buffer_sizes=None,
    constants=Vector(Table(offset=U64, size=U64, key=STRING)),
)
