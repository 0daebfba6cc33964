"""The declared schema, against the bindings that LiteRT generates, and the writer and reader."""

import re
from importlib import resources

import numpy as np
import pytest
import torch
from ai_edge_litert import schema_py_generated as generated

from lowerdeck import tflite
from lowerdeck.ir import Quantization, TensorType, raw_bytes
from lowerdeck.testing import assert_close
from lowerdeck.tflite import Model, Operator, Subgraph, Tensor, schema

BYTES = TensorType(torch.int8, (5,), Quantization(torch.int8, 0.5, -3))


def with_custom_operator():
    x, y = Tensor(BYTES, "x", offset=0), Tensor(BYTES, "y", offset=4096)
    constants = [
        Tensor(TensorType(torch.uint8, (size,)), data=raw_bytes(torch.arange(size).byte()))
        for size in (1, 7, 24, 7)
    ]
    call = Operator("acme", [x, None, *constants], [y], custom_options=b"\x01\x02")
    return Model([Subgraph("main", [x], [y], [call])], {"main": 0}, {"note": b"abc"})


def test_each_builtin_has_the_formats_code():
    ours = {name: each.code for name, each in schema.BUILTINS.items()}
    assert ours == {name: getattr(generated.BuiltinOperator, name) for name in ours}


@pytest.mark.parametrize("name", [name for name, each in schema.BUILTINS.items() if each.options])
def test_each_builtin_has_the_formats_table_of_options(name):
    x = Tensor(BYTES)
    options = {"keep_rank": True} if name == "FULLY_CONNECTED" else {}
    data = tflite.write_model(Model([Subgraph("", [], [], [Operator(name, [], [x], options)])]))
    (operator,) = generated.ModelT.InitFromPackedBuf(data).subgraphs[0].operators
    found = type(operator.builtinOptions).__name__.removesuffix("OptionsT").upper()
    shared = re.sub(r"(AVERAGE|MAX)_POOL", "POOL", re.sub(r"MEAN|^SUM|REDUCE_.*", "REDUCER", name))
    assert found == shared.replace("_", "")


def test_custom_operators_metadata_and_offsets_survive_writing_and_reading():
    data = tflite.write_model(with_custom_operator())
    model = tflite.read_model(data)
    (call,) = model.operators()
    assert (call.name, call.custom_options, call.inputs[1]) == ("acme", b"\x01\x02", None)
    assert [(x.type, x.offset) for x in (call.inputs[0], *call.outputs)] == [
        (BYTES, 0),
        (BYTES, 4096),
    ]
    assert (model.metadata, model.signatures) == ({"note": b"abc"}, {"main": 0})
    assert tflite.write_model(model) == data
    assert 4096 + 16 < tflite.arena_bytes(model) < 4096 + 2048


def test_constants_are_aligned_to_16_bytes_and_stored_once():
    data = tflite.write_model(with_custom_operator())
    (call,) = tflite.read_model(data).operators()
    start, *addresses = (
        np.frombuffer(each, np.uint8).ctypes.data
        for each in (data, *(x.data for x in call.inputs[2:]))
    )
    assert {(address - start) % 16 for address in addresses} == {0}
    assert len(set(addresses)) == 3


def test_a_runner_takes_only_the_custom_operators_that_it_knows(tmp_path):
    (path := tmp_path / "custom.tflite").write_bytes(tflite.write_model(with_custom_operator()))
    description = tflite.describe(path)
    assert description.details["custom_operators"] == {"acme": 1}
    for known, accepts in [([], False), (["acme"], True)]:
        runner = tflite.tflite_runner("test", tflite.LITERT, tflite.LiteRtInterpreter, known)
        assert runner.accepts(description) == accepts


def test_a_file_from_tensorflows_converter_is_described_and_run():
    path = resources.files("tflite_micro") / "python/tflite_micro/sine_float.tflite"
    assert tflite.describe(path).details["operators"] == {"FULLY_CONNECTED": 3}
    session = tflite.tflite_runner("test", tflite.LITERT, tflite.LiteRtInterpreter).open(path)
    x = torch.tensor([[1.5]])
    assert_close(session.run([x]), [x.sin()], 0.05)
