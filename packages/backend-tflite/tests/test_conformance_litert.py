"""The conformance kit on LiteRT, with its XNNPACK delegate and without."""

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
        abs add amax amin avg_pool broadcast clamp concat conv conv_transpose div elu gelu gru
        hardswish leaky_relu linear logical_and logical_not logical_or lstm matmul max_pool
        maximum mean minimum mul pad put reshape resize_bilinear rnn sigmoid slice sub sum take
        tanh transpose where
    """,
    "dynamic-int8": "conv gru linear lstm rnn",
    "dynamic-int4": "conv gru linear lstm rnn",
    "fp16": "conv conv_transpose gru linear lstm rnn",
}


class TestFloat32(Conformance):
    target = "litert"
    takes_loops = True
    operators = COVERED
    refusals = ()
    quantize = "float32"


@pytest.mark.long
class TestEveryScheme(TestFloat32):
    quantize = None


@pytest.mark.long
@pytest.mark.usefixtures("without_xnnpack")
class TestEverySchemeWithoutXnnpack(TestFloat32):
    quantize = None
