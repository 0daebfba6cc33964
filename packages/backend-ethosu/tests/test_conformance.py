from lowerdeck.testing import Conformance


class TestU55(Conformance):
    target = "ethos-u55-128"
    quantize = "int8"


class TestU85(Conformance):
    target = "ethos-u85-256"
    quantize = "int8"
