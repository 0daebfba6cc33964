"""Several methods in one file share weights and state. The weights may be in a separate file."""

import copy

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from executorch.extension.pybindings import portable_lib
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.cli import main
from lowerdeck.testing import assert_close


class Translator(nn.Module):
    """A model whose `encode` writes a memory that `decode` reads. Only `decode` counts steps."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(50, 64), nn.Linear(64, 64)
        self.register_buffer("memory", randn(4, 64))
        self.register_buffer("steps", torch.ones(1), persistent=False)

    def forward(self, tokens):
        return self.mix(self.embed(tokens))

    def encode(self, tokens):
        self.memory.copy_(self(tokens).tanh())
        return self.memory.sum()

    def decode(self, token, *, row):
        self.steps.add_(1)
        seen = self.memory.index_copy(0, row, self.embed(token))
        return self.mix(seen) * self.steps


TOKENS, TOKEN = torch.tensor([3, 1, 4, 1]), torch.tensor([9])
ROWS = [{"row": torch.tensor([index])} for index in (1, 2, 0)]


def compile_both(model, **options):
    methods = {"encode": model.encode, "decode": model.decode}
    inputs = {"encode": (TOKENS,), "decode": (TOKEN,)}
    options.setdefault("target", "xnnpack")
    return ld.compile(methods, inputs, kwargs={"decode": ROWS[0]}, **options)


def run_session(encode, decode):
    return [decode(TOKEN, **ROWS[0]), encode(TOKENS), *(decode(TOKEN, **row) for row in ROWS)]


@pytest.fixture
def model():
    return Translator().eval().requires_grad_(False)


@pytest.mark.parametrize("separate", [False, True])
def test_methods_share_their_state_and_weights(model, separate, tmp_path):
    reference = copy.deepcopy(model)
    program = compile_both(model, options={"separate_weights": separate})
    assert_close(model.state_dict(), reference.state_dict(), 0)
    expected = run_session(reference.encode, reference.decode)
    for _ in range(2):
        assert_close(run_session(*(each.run for each in program.methods.values())), expected)
        assert program.verify().ok
        program.reset()

    weights = sum(each.nbytes for each in model.parameters())
    program.save(tmp_path / "model.pte")
    sizes = {path.name: path.stat().st_size for path in tmp_path.iterdir()}
    assert weights <= program.report.memory.constant_bytes < 1.02 * weights
    assert sum(sizes.values()) == program.report.file_bytes < weights + model.embed.weight.nbytes
    assert (sizes["model.pte"] < weights / 3) == separate == ("model.ptd" in sizes)
    assert list(program.report.to_dict()["methods"]) == ["encode", "decode"]
    assert "share_memory_arenas=required" in str(program.report)


def test_loading_a_later_method_late_keeps_the_state(model, tmp_path):
    compile_both(model).save(tmp_path / "model.pte")
    loaded = portable_lib._load_program(str(tmp_path / "model.pte"))
    loaded.load_method("encode")([TOKENS])
    model.encode(TOKENS)
    assert_close(
        loaded.load_method("decode")([TOKEN, ROWS[0]["row"]]), model.decode(TOKEN, **ROWS[0])
    )


def test_each_method_has_its_own_calibration(model):
    batches = {"encode": [(TOKENS,)], "decode": [(TOKEN, row["row"]) for row in ROWS]}
    program = compile_both(model, quantize=ld.Quantize("int8", batches))
    assert program.report.quantization.operators["int8"]["linear"] == 2
    result = program.methods["decode"].verify()
    assert result.ok
    with pytest.raises(ld.LowerdeckError, match="no batches for the method `decode`"):
        compile_both(model, quantize=ld.Quantize("int8", {"encode": batches["encode"]}))


def test_saved_programs_share_state_by_name(tmp_path, monkeypatch):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(()))

        def forward(self, x):
            return self.total.add_(x.sum()) * 1

    monkeypatch.chdir(tmp_path)
    for name, size in (("many", 3), ("one", 1)):
        torch.export.save(torch.export.export(Total(), (randn(size),)), f"{name}.pt2")
    methods = ld.compile({"many": "many.pt2", "one": "one.pt2"}, target="xnnpack").methods
    assert [methods["many"].run(torch.ones(3)), methods["one"].run(torch.ones(1))] == [3, 4]

    def lowerdeck(*arguments):
        return CliRunner().invoke(main, arguments, catch_exceptions=False).output

    lowerdeck("compile", "many.pt2", "one.pt2", "-t", "xnnpack", "-O", "separate_weights=true")
    np.save("x.npy", [5.0])
    assert "one.x" in lowerdeck("inspect", "many.pte")
    assert "[5.]" in lowerdeck("run", "many.pte", "x.npy", "--method", "one")
    assert "It has: many, one" in lowerdeck("run", "many.pte", "x.npy", "--method", "two")
    (tmp_path / "many.ptd").unlink()
    assert "keeps its weights in many.ptd" in lowerdeck("run", "many.pte", "x.npy", "-m", "one")


def test_mistakes_are_explained(model):
    with pytest.raises(ld.LowerdeckError, match=r'program\.methods\["encode"\]'):
        compile_both(model).run(TOKENS)
    with pytest.raises(ld.LowerdeckError, match="`inputs` is a dict by their names: encode"):
        ld.compile({"encode": model.encode}, (TOKENS,), "xnnpack")
    with pytest.raises(ld.LowerdeckError, match="In the method `decode`: A module needs example"):
        ld.compile({"decode": model.decode}, target="xnnpack")


def test_winograd_takes_only_the_filters_that_one_method_reads():
    first, second = (
        nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64)).eval() for _ in range(2)
    )
    images = {"small": (torch.randn(1, 64, 18, 18),), "large": (torch.randn(1, 64, 56, 56),)}
    filter_bytes = first[0].weight.nbytes

    # Winograd otherwise skips a model's first layer.
    options = {"assume_finite": True}

    shared = ld.compile({"small": first, "large": first}, images, "xnnpack", options=options)
    assert shared.verify().ok
    assert shared.report.file_bytes < 1.1 * filter_bytes

    apart = ld.compile({"small": first, "large": second}, images, "xnnpack", options=options)
    assert apart.verify().ok
    assert apart.report.file_bytes > 2.5 * filter_bytes
