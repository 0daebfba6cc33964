from lowerdeck.testing import Conformance


class TestFloat(Conformance):
    target = "xnnpack"
    random_graphs = 25


class TestInt8(Conformance):
    target = "xnnpack"
    quantize = "int8"
    cases = 1
