"""The operators of the IR. `ops.conv` is an `Op`, and `builder.conv(...)` applies it."""

from lowerdeck.ir.ops.conversions import dequantize, fake_quantize, quantize, reinterpret
from lowerdeck.ir.ops.elementwise import (
    abs,
    add,
    cast,
    ceil,
    clamp,
    cos,
    div,
    elu,
    equal,
    erf,
    exp,
    floor,
    floor_div,
    gelu,
    hardswish,
    leaky_relu,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    maximum,
    minimum,
    mul,
    neg,
    not_equal,
    pow,
    prelu,
    remainder,
    round,
    rsqrt,
    sigmoid,
    sin,
    sqrt,
    sub,
    tanh,
    where,
)
from lowerdeck.ir.ops.foreign import aten
from lowerdeck.ir.ops.layers import (
    attention,
    layer_norm,
    linear,
    log_softmax,
    matmul,
    rms_norm,
    softmax,
)
from lowerdeck.ir.ops.movement import (
    broadcast,
    concat,
    iota,
    pad,
    put,
    reshape,
    size_value,
    slice,
    take,
    transpose,
)
from lowerdeck.ir.ops.recurrent import gru, lstm, rnn, scan
from lowerdeck.ir.ops.reductions import amax, amin, argmax, argmin, cumsum, mean, sum
from lowerdeck.ir.ops.spatial import avg_pool, conv, conv_transpose, max_pool, resize_bilinear
