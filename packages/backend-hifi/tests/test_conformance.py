import pytest

from lowerdeck.testing import Conformance

pytestmark = pytest.mark.usefixtures("cc")


class TestFloat(Conformance):
    target = "hifi4"


class TestInt8(Conformance):
    target = "hifi5"
    quantize = "int8"
