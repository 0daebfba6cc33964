"""The conformance kit on TOSA, in float32 and in every scheme."""

from lowerdeck.testing import Conformance, Refusal

COVERED = """
    abs add amax amin argmax argmin attention avg_pool broadcast cast ceil clamp concat conv
    conv_transpose cos cumsum div elu equal erf exp floor floor_div gelu gru hardswish
    layer_norm leaky_relu less less_equal linear log log_softmax logical_and logical_not
    logical_or lstm matmul max_pool maximum mean minimum mul neg not_equal pad pow prelu put
    remainder reshape resize_bilinear rms_norm rnn round rsqrt sigmoid sin slice softmax sqrt
    sub sum take tanh transpose where
"""
WITH_A_CASE_OF_SEVEN_AXES = """
    abs add amax amin argmin broadcast cast ceil clamp concat cos cumsum elu equal erf exp floor
    floor_div gelu hardswish layer_norm less_equal linear log_softmax logical_and logical_not
    logical_or maximum mean minimum mul neg pad prelu put remainder reshape rms_norm round
    sigmoid sin slice softmax sqrt sub sum take transpose where
"""


class TestTosa(Conformance):
    target = "tosa"
    takes_loops = True
    operators = dict.fromkeys(["float32", "int8", "int16x8"], COVERED)
    refusals = (
        Refusal("tensors have at most 6 axes", WITH_A_CASE_OF_SEVEN_AXES),
        # These cases round integers.
        Refusal("the data is float32 or float16", "ceil floor"),
    )
