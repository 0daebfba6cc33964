"""The models that edge compilers are known to get wrong."""

import pytest

import lowerdeck as ld
from lowerdeck.testing import assert_close
from models.cases import CASES


def is_float_xnnpack(case):
    return case.target == "xnnpack" and case.scheme is None


@pytest.mark.parametrize("name", [name for name in CASES if is_float_xnnpack(CASES[name]())])
def test_float_xnnpack_case(name, tmp_path, load_in_runtime):
    case, reference = CASES[name](), CASES[name]().model
    program = ld.compile(
        case.model, case.make_inputs(), target=case.target, dynamic_shapes=case.dynamic_shapes
    )
    calls = [case.make_inputs() for _ in range(case.calls)]
    if case.other_inputs:
        calls += [case.other_inputs(), case.make_inputs()]
    expected = [reference(*inputs) for inputs in calls]

    path = tmp_path / "case.pte"
    program.save(path)
    for forward in (program.run, load_in_runtime(path, "file"), load_in_runtime(path, "buffer")):
        assert_close([forward(*inputs) for inputs in calls], expected)
