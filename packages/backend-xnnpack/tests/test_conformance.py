"""The conformance kit on XNNPACK, in float32 and in every scheme."""

import pytest

from lowerdeck.testing import Conformance, Refusal

OWN_OPERATORS = "lowerdeck_xnnpack.fill_or_negate lowerdeck_xnnpack.nan_indicator"
IN_FLOAT32 = """
    abs add amax amin argmax argmin attention avg_pool broadcast ceil clamp concat conv
    conv_transpose cos div elu erf exp floor gelu gru hardswish layer_norm leaky_relu linear log
    log_softmax lstm matmul max_pool maximum mean minimum mul neg pad prelu reshape
    resize_bilinear rms_norm rnn rsqrt sigmoid sin slice softmax sqrt sub sum tanh transpose
"""
IN_INT8 = """
    add amax argmax clamp concat conv conv_transpose elu erf gelu gru hardswish linear
    log_softmax lstm max_pool mean mul pad reshape rnn sigmoid slice sub sum tanh transpose
"""
COVERED = {
    "float32": f"{IN_FLOAT32} {OWN_OPERATORS}",
    "int8": IN_INT8,
    "dynamic-int8": "conv gru linear lstm rnn",
    "dynamic-int4": "conv gru linear lstm rnn",
    "fp16": "conv conv_transpose gru linear lstm rnn",
}


class TestXnnpack(Conformance):
    target = "xnnpack"
    takes_loops = True
    operators = COVERED
    # Any other case that the delegate does not take runs on the runtime's kernels.
    refusals = (Refusal("tensors are float32", OWN_OPERATORS),)
    takes_data_sizes = True
    random_graphs = 10


@pytest.mark.long
class TestMoreRandomGraphs(TestXnnpack):
    random_graphs = 25
