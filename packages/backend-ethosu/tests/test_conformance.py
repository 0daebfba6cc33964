"""The conformance kit on both families of NPU, in every scheme."""

from typing import ClassVar

import pytest

from lowerdeck.testing import Conformance

ON_EVERY_NPU = """
    abs add amax amin argmax argmin attention avg_pool broadcast cast ceil clamp concat conv
    conv_transpose cos cumsum div elu equal erf exp floor floor_div gelu gru hardswish
    layer_norm leaky_relu less less_equal linear log log_softmax logical_and logical_not
    logical_or lstm matmul max_pool maximum mean minimum mul neg not_equal pad pow prelu
    remainder reshape resize_bilinear rms_norm rnn round rsqrt sigmoid sin slice softmax sqrt
    sub sum take tanh transpose where
"""


class TestU55(Conformance):
    target = "ethos-u55-128"
    takes_loops = True
    runs_floats = False
    operators = dict.fromkeys(["int8", "int16x8"], ON_EVERY_NPU)
    refusals = ()


class TestU85(Conformance):
    target = "ethos-u85-256"
    takes_loops = True
    quantize = "int8"
    operators = dict.fromkeys(["int8", "int16x8"], f"{ON_EVERY_NPU} put")
    refusals = ()


@pytest.mark.long
class TestU85InEveryScheme(TestU85):
    quantize = None
    runs_floats = False


@pytest.mark.long
class TestU55AsC(TestU55):
    options: ClassVar = {"format": "c"}
    quantize = "int8"


@pytest.mark.long
class TestU55AsTflite(TestU55):
    options: ClassVar = {"format": "tflite"}
    quantize = "int8"
    operators: ClassVar = {"int8": f"{ON_EVERY_NPU} put"}
