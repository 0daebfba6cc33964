"""The operators of the IR. `ops.conv` is an `Op`, and `builder.conv(...)` applies it."""

from lowerdeck.ir.ops.aten_call import aten, fill_operands
from lowerdeck.ir.ops.checks import CheckFailedError, check
from lowerdeck.ir.ops.control_flow import (
    EndlessLoopError,
    cond,
    most_runs,
    nodes_with_runs,
    scan,
    while_loop,
)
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
from lowerdeck.ir.ops.integer import (
    SUM_TYPES,
    TABLE_FRACTION_BITS,
    high_word,
    integer_avg_pool,
    integer_conv,
    integer_conv_transpose,
    integer_matmul,
    integer_resize,
    join_words,
    leading_zeros,
    mul_shift,
    rescale,
    resize_gain,
    shift_left,
    shift_right,
    table,
)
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
from lowerdeck.ir.ops.recurrent import gru, lstm, rnn
from lowerdeck.ir.ops.reductions import (
    amax,
    amin,
    argmax,
    argmin,
    cumsum,
    identity_of_extreme,
    mean,
    sum,
)
from lowerdeck.ir.ops.resampling import resample
from lowerdeck.ir.ops.selection import define_size, nonzero
from lowerdeck.ir.ops.spatial import (
    avg_pool,
    channels_first_order,
    channels_last_order,
    conv,
    conv_transpose,
    max_pool,
    resize_bilinear,
    sampling,
)
from lowerdeck.ir.ops.spectral import fourier
