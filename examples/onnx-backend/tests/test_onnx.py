"""The conformance kit and one whole model, on ONNX Runtime."""

from torch import nn, randn

from lowerdeck.testing import Conformance, Refusal, check

COVERED = """
    add amax attention broadcast clamp concat div erf exp gelu gru hardswish layer_norm
    leaky_relu linear lstm matmul maximum mean minimum mul prelu reshape resize_bilinear
    rms_norm rnn rsqrt sigmoid slice softmax sqrt sub sum tanh transpose
"""
OPERATORS = {"float32": COVERED}
# The operators and random models with a case that needs an operator that the target lacks.
LACKING = """
    abs amin argmax argmin attention avg_pool cast ceil conv conv_transpose cos cumsum elu equal
    floor floor_div less less_equal log log_softmax logical_and logical_not logical_or max_pool
    neg not_equal pad pow put remainder round sin take where views-1 views-4 layers-0 layers-1
    layers-2 layers-3 layers-4
"""
# The operators with a case on integers or booleans.
WITH_INTEGERS = """
    add amax amin argmax argmin broadcast clamp concat cumsum floor_div maximum minimum mul
    not_equal pow put remainder reshape slice sub sum take transpose
"""


class TestConformance(Conformance):
    target = "onnx"
    operators = OPERATORS
    refusals = (Refusal("has no `", LACKING), Refusal("the data is float32", WITH_INTEGERS))


def test_a_transformer_layer():
    check(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"), randn(5, 2, 16), target="onnx")
