"""The conformance kit on TensorFlow Lite Micro, in arenas of exactly the reported size."""

import pytest

from lowerdeck.testing import Conformance

COVERED = {
    "float32": """
        abs add amax amin argmax argmin attention avg_pool broadcast cast ceil clamp concat conv
        conv_transpose cos cumsum div elu equal erf exp floor floor_div gelu gru hardswish
        layer_norm leaky_relu less less_equal linear log log_softmax logical_and logical_not
        logical_or lstm matmul max_pool maximum mean minimum mul neg not_equal pad pow prelu put
        remainder reshape resize_bilinear rms_norm rnn round rsqrt sigmoid sin slice softmax
        sqrt sub sum take tanh transpose where
    """,
    "int8": """
        abs add amax amin argmax argmin attention avg_pool broadcast clamp concat conv
        conv_transpose cos div elu erf gelu gru hardswish layer_norm leaky_relu linear
        logical_and logical_not logical_or lstm matmul max_pool maximum mean minimum mul neg pad
        pow prelu put reshape resize_bilinear rms_norm rnn sigmoid sin slice softmax sub sum
        take tanh transpose where
    """,
    "int16x8": """
        abs add attention avg_pool broadcast clamp concat conv conv_transpose div gru layer_norm
        leaky_relu linear logical_and logical_not logical_or lstm matmul max_pool maximum mean
        minimum mul pad pow put reshape resize_bilinear rms_norm rnn sigmoid slice softmax sub
        sum tanh transpose where
    """,
}


class TestInt8(Conformance):
    target = "tflite-micro"
    takes_loops = True
    operators = COVERED
    refusals = ()
    quantize = "int8"


@pytest.mark.long
class TestEveryScheme(TestInt8):
    quantize = None
