"""The ExecuTorch program format, `ET12`, as far as Lowerdeck writes and reads it."""

import struct

import torch

from lowerdeck.backend.flatbuffer import (
    BOOL,
    BYTES,
    F64,
    I8,
    I32,
    I64,
    STRING,
    U8,
    U32,
    U64,
    Table,
    Union,
    Vector,
)

IDENTIFIER = b"ET12"

HEADER = struct.Struct("<4sIQQQ")
"""The magic, the header's size, the flatbuffer's size, and the segments' start and size."""
HEADER_MAGIC = b"eh00"
HEADER_OFFSET = 8
CHECKSUM_OFFSET = HEADER_OFFSET + HEADER.size
"""The position of the checksum: between the header and the root table, which runtimes skip."""
SEGMENT_ALIGNMENT = 128

WEIGHTS_SUFFIX = ".ptd"
WEIGHTS_IDENTIFIER = b"FT01"
SEPARATE_WEIGHTS_KEY = "lowerdeck.separate_weights"
"""The key of an empty named entry, which records that a program needs its `.ptd`."""

FAILING_KERNEL = "aten::gelu.out"
"""The kernel that a failed check calls, since the runtime has no kernel that asserts. It refuses
and logs an unknown `approximate` argument, so the check passes its message as that argument.
"""
FAILURE_PREFIX = "Lowerdeck check: "

SCALAR_TYPES = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bool: 11,
    torch.bfloat16: 15,
}
DTYPES = {code: dtype for dtype, code in SCALAR_TYPES.items()}
STATIC, BOUNDED = 0, 1
IN_SEGMENT = 1
CHANNELS_LAST = [0, 2, 3, 1]

_TENSOR = Table(
    scalar_type=I8,
    storage_offset=None,
    sizes=Vector(I32),
    dim_order=Vector(U8),
    requires_grad=None,
    data_index=U32,
    allocation=Table(arena=U32, offset_low=U32, offset_high=U32),
    layout=None,
    dynamism=I8,
    extra=Table(initial_states_index=U64, name=STRING, is_external=BOOL),
)
_VALUE = Union(
    {
        "none": Table(),
        "int": Table(value=I64),
        "bool": Table(value=BOOL),
        "float": Table(value=F64),
        "tensor": _TENSOR,
        "str": Table(value=STRING),
        "int_list": Table(items=Vector(I64)),
        "float_list": Table(items=Vector(F64)),
        "bool_list": Table(items=Vector(BOOL)),
        "tensor_list": Table(items=Vector(I32)),
        "optional_tensor_list": Table(items=Vector(I32)),
    }
)
_CALL = Table(index=I32, args=Vector(I32))
_INSTRUCTION = Union(
    {
        "kernel": _CALL,
        "delegate": _CALL,
        "move": Table(source=I32, destination=I32),
        "jump": Table(unless=I32, destination=I32),
        "free": Table(value=I32),
    }
)
_METHOD = Table(
    name=STRING,
    containers=Table(inputs=STRING, outputs=STRING),
    values=Vector(Table(value=_VALUE)),
    inputs=Vector(I32),
    outputs=Vector(I32),
    chains=Vector(
        Table(
            inputs=Vector(I32), outputs=Vector(I32), instructions=Vector(Table(call=_INSTRUCTION))
        )
    ),
    operators=Vector(Table(name=STRING, overload=STRING)),
    delegates=Vector(
        Table(
            id=STRING,
            payload=Table(location=I8, index=U32),
            compile_specs=Vector(Table(key=STRING, value=BYTES)),
        )
    ),
    arena_sizes=Vector(I64),
)
_SUBSEGMENTS = Table(segment=U32, offsets=Vector(U64))
PROGRAM = Table(
    version=U32,
    methods=Vector(_METHOD),
    inline_constants=Vector(Table(data=BYTES)),
    inline_payloads=Vector(Table(data=BYTES)),
    segments=Vector(Table(offset=U64, size=U64)),
    constants=_SUBSEGMENTS,
    initial_states=Vector(_SUBSEGMENTS),
    named_data=Vector(Table(key=STRING, segment=U32)),
)
