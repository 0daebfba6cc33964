"""The conformance kit on both HiFi cores, in float32 and in every scheme."""

import pytest

from lowerdeck.testing import Conformance, Refusal

pytestmark = pytest.mark.usefixtures("cc")

COVERED = """
    abs add amax amin argmax argmin attention avg_pool broadcast cast ceil clamp concat conv
    conv_transpose cos cumsum div elu equal erf exp floor floor_div gelu gru hardswish
    layer_norm leaky_relu less less_equal linear log log_softmax logical_and logical_not
    logical_or lstm matmul max_pool maximum mean minimum mul neg not_equal pad pow prelu put
    remainder reshape resize_bilinear rms_norm rnn round rsqrt sigmoid sin slice softmax sqrt
    sub sum take tanh transpose where
"""


class TestHifi5(Conformance):
    target = "hifi5"
    takes_loops = True
    operators = dict.fromkeys(["float32", "int8", "uint8", "int16x8"], COVERED)
    refusals = (Refusal("the data is float32", "ceil floor"),)


@pytest.mark.long
class TestHifi4(TestHifi5):
    target = "hifi4"
    takes_loops = True
