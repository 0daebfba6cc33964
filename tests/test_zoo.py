"""Every zoo model, from PyTorch to the stock runtime."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import lowerdeck as ld
from lowerdeck.pte import describe
from lowerdeck.testing import assert_close
from models import zoo
from models.llama import Llama, decode_step

DECODE_STEPS = 12

LOOKUPS = {"aten::embedding.out"}
CACHE_WRITES = {"aten::index_put_"}
MASKS = {"aten::_to_copy.out", "aten::le.Tensor_out"}
NEGATIVE_INDICES = {"aten::lt.Tensor_out", "aten::mul.out", "aten::add.out"}
DECODER_KERNELS = LOOKUPS | CACHE_WRITES | MASKS | NEGATIVE_INDICES
# The cache's views compute nothing: they cut a large cache to the part that is filled.
CACHE_VIEWS = {"aten::_local_scalar_dense", "aten::empty.out"}
# This kernel stores the flag that says whether the cache holds infinity or NaN.
CACHE_WATCH = {"aten::copy_"}
# These count a loop's steps, and copy its rows and its state between blocks of steps.
LOOPS = {"executorch_prim::add.Scalar", "executorch_prim::eq.Scalar", "aten::alias_copy.out"}
LOOPS |= {"aten::select_copy.int_out", "executorch_prim::et_copy_index.tensor"}

# Every model that is not listed must be a single delegate call and nothing else.
ALLOWED_KERNELS = {
    "rnnt": LOOKUPS,
    "lstm": LOOPS,
    "minilm": LOOKUPS | MASKS,
    "baby_llama": DECODER_KERNELS,
    "llama_50m": DECODER_KERNELS | CACHE_VIEWS | CACHE_WATCH,
}


@dataclass
class Compiled:
    name: str
    program: ld.Program
    path: Path
    calls: list
    expected: list


@pytest.fixture(scope="module", params=zoo.ZOO)
def compiled(request, tmp_path_factory):
    model, make_inputs = zoo.load(request.param)
    program = ld.compile(model, make_inputs(), target="xnnpack")
    path = tmp_path_factory.mktemp("zoo") / f"{request.param}.pte"
    program.save(path)
    calls = [make_inputs()]
    if isinstance(model, Llama):
        positions = [*range(DECODE_STEPS), model.config.context - 1]
        # The first call sees slots that only later calls fill, so it tells whether state is fresh.
        calls = [decode_step(model.config, position) for position in (DECODE_STEPS, *positions)]
    yield Compiled(request.param, program, path, calls, [model(*inputs) for inputs in calls])
    path.unlink()


@pytest.mark.parametrize("source", ["file", "buffer"])
def test_matches_pytorch_on_the_stock_runtime(compiled, source, load_in_runtime):
    forward = load_in_runtime(compiled.path, source)
    assert_close([forward(*inputs) for inputs in compiled.calls], compiled.expected)


def test_run_matches_pytorch_before_and_after_reset(compiled):
    program = compiled.program
    for _ in range(2 if program.report.state else 1):
        assert_close([program.run(*inputs) for inputs in compiled.calls], compiled.expected)
        program.reset()


def test_only_lookups_masks_and_cache_writes_are_outside_the_delegate(compiled):
    details = describe(compiled.path).details
    kernels = details["kernel_calls"]
    assert set(kernels) <= ALLOWED_KERNELS.get(compiled.name, set())
    if compiled.name not in ALLOWED_KERNELS:
        assert details["delegate_calls"] == {"XnnpackBackend": 1}
    # Each of these kernels runs once per call. More would mean that a layer has fallen back.
    assert all(kernels.get(name, 0) <= 1 for name in NEGATIVE_INDICES | CACHE_WATCH)


def test_report_agrees_with_the_file(compiled):
    report, details = compiled.program.report, describe(compiled.path).details
    assert report.file_bytes == compiled.path.stat().st_size
    assert report.kernel_calls == details["kernel_calls"]
    assert report.delegate_calls == sum(details["delegate_calls"].values())
    assert report.memory.arena_bytes == details["arena_bytes"]
