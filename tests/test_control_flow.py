"""Branches and loops in the emitted file of each target: results, placement, size and memory."""

import functools
import itertools

import pytest
import torch
from torch import nn, randn, tensor
from torch._higher_order_ops.associative_scan import associative_scan
from torch._higher_order_ops.map import map as torch_map
from torch._higher_order_ops.scan import scan as torch_scan
from torch.utils import _pytree as pytree

import lowerdeck as ld
from lowerdeck.ir import ops
from lowerdeck.pte import read_program
from lowerdeck.pte.stepper import Stepper
from lowerdeck.testing import as_module, assert_close, check
from models.control_flow import MODELS, Layers, cond, scan, while_loop

DYNAMIC = [
    "predicate_on_a_size",
    "branches_of_different_shapes",
    "scan_of_any_length",
    "scan_over_rows_of_any_size",
]
STATIC = [name for name in MODELS if name not in DYNAMIC]
WITH_STEPS_FROM_DATA = ["steps_from_an_input", "swapped_carries", "state_written_in_a_loop"]


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@functools.cache
def exported(name):
    example = MODELS[name]()
    return torch.export.export(
        example.model, example.calls[0], dynamic_shapes=example.dynamic_shapes
    )


def compiled(name, target, scheme=None, **settings):
    quantize = scheme and ld.Quantize(scheme, MODELS[name]().calls)
    return ld.compile(exported(name), None, target, quantize=quantize, **settings)


def assert_right(run, name, tolerance=1e-4):
    """Compare each output over all calls of an example, since one call may have few numbers."""
    example = MODELS[name]()
    actual, expected = (
        [pytree.tree_leaves(each(*call)) for call in example.calls] for each in (run, example.model)
    )
    for ours, theirs in zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True):
        assert [y.shape for y in ours] == [y.shape for y in theirs]
        assert_close(
            *(torch.cat([y.flatten() for y in side]) for side in (ours, theirs)), tolerance
        )


def assert_layers_on_target(program):
    assert not {"linear", "cond", "while_loop", "scan"} & {x.op for x in program.report.fallbacks}


@pytest.mark.parametrize("scheme", [None, "int8", "dynamic-int8"])
@pytest.mark.parametrize("name", MODELS)
def test_xnnpack(name, scheme):
    program = compiled(name, "xnnpack", scheme)
    assert_right(program.run, name, 0.05 if scheme else 1e-4)
    assert_layers_on_target(program)
    if scheme:
        assert "linear" not in program.report.quantization.operators.get("float", {})


@pytest.mark.parametrize("name", ["weights_inside_and_outside", "long_reverse_scan"])
def test_with_the_phones_weight_cache(on_phone, name):
    assert_right(compiled(name, "xnnpack").run, name)


@pytest.mark.long
@pytest.mark.parametrize("name", MODELS)
def test_all_models_with_the_phones_weight_cache(on_phone, name):
    assert_right(compiled(name, "xnnpack", "int8").run, name, 0.05)


@pytest.mark.parametrize("name", ["nested_branches", "swapped_carries", "long_reverse_scan"])
def test_the_runtime_verifies_the_jumps(name, tmp_path, load_in_runtime):
    compiled(name, "xnnpack").save(tmp_path / "model.pte")
    assert_right(load_in_runtime(tmp_path / "model.pte"), name)


FLOWS = [
    ("tosa", None, {}),
    ("hifi4", "int8", {}),
    ("ethos-u55-128", "int8", {}),
    ("tosa", "int8", {}),
    ("hifi4", None, {}),
    ("ethos-u85-256", "int8", {"format": "c"}),
]


def each_flow_with_each_model():
    """Yield all pairs. The quick ones give each model two flows."""
    for (row, name), (column, flow) in itertools.product(enumerate(STATIC), enumerate(FLOWS)):
        marks = [pytest.mark.long] if (row + column) % 3 else []
        yield pytest.param(name, *flow, marks=marks, id=f"{name}-{flow[0]}-{flow[1]}")


@pytest.mark.parametrize(("name", "target", "scheme", "options"), list(each_flow_with_each_model()))
def test_other_targets(name, target, scheme, options):
    program = compiled(name, target, scheme, options=options)
    assert_right(program.run, name, 0.05 if scheme else 1e-4)
    assert_layers_on_target(program)


@pytest.mark.parametrize("name", [name for name in STATIC if name not in WITH_STEPS_FROM_DATA])
def test_a_target_without_control_flow_predicates_and_unrolls(name, tmp_path, cli):
    program = compiled(name, "tosa", options={"control_flow": False})
    assert_right(program.run, name)
    program.save("flat.tosa")
    listed = cli("inspect", "flat.tosa").stdout
    assert "COND_IF" not in listed
    assert "WHILE_LOOP" not in listed


def test_a_target_without_loops_refuses_steps_that_data_decides():
    with pytest.raises(ld.UnsupportedError, match=r"(?s)control_flow\.py:\d+.*no `while_loop`"):
        compiled("steps_from_an_input", "tosa", options={"control_flow": False})


@pytest.mark.parametrize("target", ["tosa", "hifi4", "ethos-u55-128"])
def test_a_target_with_static_shapes_refuses_a_scan_of_any_length(target):
    with pytest.raises(ld.UnsupportedError, match=r"(?s)scan.*shapes are static"):
        compiled("scan_of_any_length", target, "int8" if "ethos" in target else None)


def test_each_format_holds_its_own_branches_and_loops(cli, tmp_path):
    compiled("loop_in_a_branch", "tosa").save("model.tosa")
    listed = cli("inspect", "model.tosa").stdout
    assert "COND_IF" in listed
    assert "WHILE_LOOP" in listed
    compiled("loop_in_a_branch", "hifi4").save("model.hifi")
    source = (tmp_path / "model.hifi/model.c").read_text()
    assert "} else {" in source
    assert "for (int step = 0; step < 5; step++)" in source


def test_only_the_branch_taken_runs():
    program = compiled("nested_branches", "xnnpack")
    for first, layers in ((1.0, {"first"}), (-1.0, {"second"})):
        x = torch.ones(2, 8)
        x[0, 0] = first
        assert {each.module for each in program.profile(x).layers if each.op == "linear"} == layers


def test_a_branch_writes_state_in_place_and_the_other_copies_nothing(tmp_path):
    def forward(self, x, position):
        def project(x):
            self.cache.copy_(self.first(x))
            return x.new_zeros(())

        cond(position[0] == 0, project, lambda x: x.new_zeros(()), (x,))
        return self.cache.sum(0)

    first, *others = [(randn(10, 8), tensor([position])) for position in (0, 1, 0, 2)]
    program = check(Layers(forward), *first, then=others, target="xnnpack", fallbacks=["eq"])
    assert set(program.report.kernel_calls) == {"aten::eq.Tensor_out"}


def test_branches_share_arena_space():
    def sorted_twice(x):
        return x.repeat(64, 1).sort().values.sum(0)

    def arena(function):
        x = randn(4, 64)
        return ld.compile(as_module(function), (x,), "xnnpack").report.memory.arena_bytes

    both = arena(lambda x: cond(x[0, 0] > 0, sorted_twice, lambda x: sorted_twice(-x), (x,)))
    assert both < 1.1 * arena(sorted_twice)


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_weights_that_a_body_shares_with_the_outside_are_stored_once(target):
    def forward(self, x):
        return cond(x[0, 0] > 0, self.first, lambda y: self.first(-y), (self.first(x),))

    program = check(Layers(forward, width=128), randn(1, 128), target=target, fallbacks=None)
    assert program.report.file_bytes < 1.2 * 128 * 128 * 4


def test_a_file_does_not_grow_with_the_steps_of_a_loop(tmp_path):
    def forward(self, x):
        return scan(lambda h, row: ((self.first(h) + row).tanh(), h.clone()), torch.zeros(8), x)

    counts = []
    for steps in (48, 4800):
        program = check(Layers(forward), randn(steps, 8), target="xnnpack")
        program.save(tmp_path / "model.pte")
        (method,) = read_program(tmp_path / "model.pte")["methods"]
        assert len(method["delegates"]) == 1
        counts.append((program.report.file_bytes, len(method["chains"][0]["instructions"])))
    assert counts[0] == counts[1]


def test_the_stepper_follows_the_jumps(tmp_path):
    def forward(x):
        return scan(lambda total, row: (total + row, total * row), x[0].clone(), x, reverse=True)

    x = torch.arange(12).view(4, 3)
    ld.compile(as_module(forward), (x,), "xnnpack").save(tmp_path / "model.pte")
    assert_close(Stepper(tmp_path / "model.pte", {}).run([x]), forward(x))


def test_images_pass_through_a_branch_and_a_loop_channels_last(tmp_path):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.block, self.head = (nn.Conv2d(4, 4, 3, padding=1) for _ in range(3))

        def forward(self, x, count):
            y = cond(count > 1, lambda y: self.block(y).relu() + y, torch.clone, (self.stem(x),))
            _, y = while_loop(lambda n, y: n > 0, lambda n, y: (n - 1, self.block(y)), (count, y))
            return self.head(y)

    x = randn(1, 4, 6, 6)
    calls = [(x, tensor(count)) for count in (2, 0, 1)]
    check(Network(), *calls[0], then=calls, target="xnnpack", fallbacks=None, dump_to=tmp_path)
    (tidied,) = tmp_path.glob("*-tidy.txt")
    assert tidied.read_text().count("transpose(") == 2


@pytest.mark.parametrize(
    ("target", "scheme"),
    [("xnnpack", "int8"), ("tosa", None), ("hifi4", None), ("ethos-u55-128", "int8")],
)
def test_an_assertion_in_a_loop_holds_only_for_the_steps_that_run(target, scheme):
    calls = [(torch.rand(2, 8) + 0.5, tensor(count)) for count in (2, 0, 1, 2)]
    quantize = scheme and ld.Quantize(scheme, calls)
    program = ld.compile(asserting_loop(), None, target, quantize=quantize)
    x = calls[0][0]
    assert_close(program.run(-x, tensor(0)), -x, 1.0 if scheme else 0)
    assert_close(program.run(x, tensor(2)), x / 4, 0.05)
    with pytest.raises(ld.LowerdeckError, match="third step"):
        program.run(x, tensor(3))
    with pytest.raises(ld.LowerdeckError, match="negative"):
        program.run(-x, tensor(1))


@functools.cache
def asserting_loop():
    def forward(x, count):
        def step(done, h):
            torch._assert_async(done < 2, "third step")
            torch._assert_async((h > 0).all(), "negative")
            return done + 1, h * 0.5

        return while_loop(lambda done, h: done < count, step, (tensor(0), x.clone()))[1]

    return torch.export.export(as_module(forward), (torch.ones(2, 8), tensor(1)))


def test_a_branch_may_return_the_rows_that_it_selects():
    def forward(x):
        return cond(x[0, 0] > 0, lambda x: x[x[:, 1] > 0] * 2, lambda x: x[:1] + 1, (x,)) + 1

    signs = [(1, 1), (-1, 1), (1, -1)]
    first, *others = [((torch.rand(4, 2) + 0.5) * tensor(each),) for each in signs]
    check(forward, *first, then=others, target="xnnpack", fallbacks=None)


def test_a_loop_may_not_write_to_its_carried_argument():
    def forward(x):
        return while_loop(lambda h: h.sum() < 9, lambda h: (h.add_(1).clone(),), (x,))

    with pytest.raises(ld.LowerdeckError, match=r"writes in place|mutat"):
        ld.compile(as_module(forward), (torch.ones(3),), "xnnpack")


def scan_of_trees(x):
    def step(carried, row):
        total, most = carried["total"] + row[0], torch.maximum(carried["most"], row[1])
        return {"total": total, "most": most}, (total * 2, [most - 1])

    initial = {"total": torch.zeros(4), "most": torch.zeros(4)}
    last, (doubled, [lower]) = torch_scan(step, initial, (x, -x), reverse=True)
    return last["most"], doubled - lower


def while_loop_of_trees(x):
    def step(count, pair):
        return count + 1, {"a": pair["b"] * 2, "b": pair["a"] + 1}

    initial = tensor(0), {"a": x + 1, "b": x - 1}
    count, pair = torch.while_loop(lambda i, _: (i < 3) & (x[0, 0] > 0), step, initial)
    return count, pair["a"] - pair["b"]


def trees_in_a_mapped_branch(x):
    def summed(row):
        (a, b), _ = torch_scan(
            lambda c, x: ((c[0] + x, c[1] * x), x.clone()), (row[0] * 0, row[0] + 1), row
        )
        return {"a": a, "b": b}

    def each(rows):
        return torch.cond(rows[0][0] > 0, summed, lambda x: {"a": x.sum(), "b": -x.sum()}, rows[1:])

    results = torch_map(each, (x, x * 2))
    return results["a"] - results["b"]


def associative_scan_of_trees(x):
    def combine(earlier, later):
        return {"a": earlier["a"] * later["a"], "b": earlier["b"] + later["b"]}

    results = associative_scan(combine, {"a": x, "b": -x}, 0, combine_mode="generic")
    return results["a"] - results["b"]


@pytest.mark.parametrize(
    "forward",
    [scan_of_trees, while_loop_of_trees, trees_in_a_mapped_branch, associative_scan_of_trees],
)
def test_verify_runs_pytorchs_own_operators_on_tuples_and_dicts(forward):
    x = randn(3, 4)
    program = ld.compile(as_module(forward), (x,), "xnnpack")
    assert program.verify().ok
    assert program.verify(-x).ok


def test_verify_runs_the_loops_of_a_module_that_was_exported_before():
    x = randn(3, 4)
    module = torch.export.export(as_module(scan_of_trees), (x,)).module()
    assert ld.compile(module, (x,), "xnnpack").verify().ok


def test_associative_scan():
    def forward(gates, values):
        def combine(earlier, later):
            return earlier[0] * later[0], earlier[1] * later[0] + later[1]

        return associative_scan(combine, (gates, values), 0, combine_mode="generic")

    check(forward, torch.rand(7, 4), randn(7, 4), target="xnnpack")


def test_a_half_precision_model_is_widened_inside_its_branches():
    def forward(self, x):
        return cond(x[0, 0] > 0, self.first, self.second, (x,))

    x = randn(2, 8).half()
    program = check(
        Layers(forward).half(), x, then=[(-x,)], target="xnnpack", fallbacks=None, tolerance=2e-3
    )
    assert_layers_on_target(program)


def test_a_branch_in_a_model_whose_first_call_differs():
    class Smoother(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.h = nn.Linear(8, 8), None

        def forward(self, x):
            h = x.tanh() if self.h is None else self.h
            self.h = cond(x[0] > 0, lambda x, h: self.layer(x + h), lambda x, h: h * 0.5, (x, h))
            return self.h

    x = randn(8)
    check(Smoother(), x, then=[(-x,), (x,), (x.abs(),)], target="xnnpack", fallbacks=None)


def test_the_report_counts_a_loops_arithmetic_for_every_step():
    report = compiled("loop_in_a_branch", "xnnpack").report
    in_layers = 2 * 5 * 8 * 8
    assert in_layers < report.arithmetic < 1.5 * in_layers
    assert [entry.op for entry in report.fallbacks] == ["gt"]


def test_the_interpreter_gives_up_on_an_endless_loop(monkeypatch):
    monkeypatch.setattr("lowerdeck.limits.LOOP_STEPS", 4)
    with pytest.raises(ld.LowerdeckError, match="has not ended after 4 steps") as raised:
        compiled("steps_from_an_input", "xnnpack", "int8")
    assert isinstance(raised.value.__cause__, ops.EndlessLoopError)
