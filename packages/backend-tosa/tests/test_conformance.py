from lowerdeck.testing import Conformance


class TestFloat(Conformance):
    target = "tosa"


class TestInt8(Conformance):
    target = "tosa"
    quantize = "int8"
