from torch import nn, randn

from lowerdeck.testing import Conformance, check


class TestConformance(Conformance):
    target = "onnx"


def test_a_transformer_layer():
    check(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu"), randn(5, 2, 16), target="onnx")
