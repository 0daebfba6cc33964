from lowerdeck.testing import Conformance


class TestLiteRt(Conformance):
    target = "litert"


class TestMicro(Conformance):
    target = "tflite-micro"
