"""Calibration, the compile's check and the noise of layers reach inside branches and loops."""

import pytest
import torch
from torch import randn, tensor

import lowerdeck as ld
from lowerdeck.testing import assert_close
from models.control_flow import Layers, cond, scan, while_loop


@pytest.fixture(autouse=True)
def _seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def by_loudness():
    """Return a model whose branches see data a hundred times apart, and its export."""

    def forward(self, x):
        level = x.abs().mean()
        return cond(
            level > 0.2, lambda x: self.first(x / level), lambda x: self.second(x * 50), (x,)
        )

    torch.manual_seed(0)
    model = Layers(forward, width=16).eval().requires_grad_(False)
    return model, torch.export.export(model, (randn(4, 16),))


def at_levels(*levels):
    return [(randn(4, 16) * level,) for level in levels]


def quantized(exported, target, batches, scheme="int8", **options):
    return ld.compile(
        exported, batches[0], target, quantize=ld.Quantize(scheme, batches, **options)
    )


@pytest.mark.parametrize(
    ("target", "io"),
    [("xnnpack", None), ("hifi4", None), ("ethos-u55-128", None), ("tosa", "float")],
)
def test_each_branch_gets_the_ranges_of_the_data_that_takes_it(by_loudness, target, io):
    model, exported = by_loudness
    program = quantized(exported, target, at_levels(*[2.0, 0.02] * 12), io=io)
    assert not program.report.quantization.mends
    assert "linear" not in program.report.quantization.operators.get("float", {})
    for (x,) in at_levels(2.0, 0.02):
        assert_close(program.run(x), model(x), 0.04)


@pytest.mark.parametrize("target", ["xnnpack", "ethos-u55-128"])
def test_a_branch_that_no_batch_takes_stays_float_and_is_reported(by_loudness, target):
    model, exported = by_loudness
    program = quantized(exported, target, at_levels(*[2.0] * 8))
    (mend,) = program.report.quantization.mends
    assert "no calibration batch runs it" in mend.reason
    assert any("second" in layer for layer in mend.layers)
    ((x,),) = at_levels(0.02)
    assert_close(program.run(x), model(x))


def test_precision_names_a_layer_in_a_branch(by_loudness):
    batches = at_levels(*[2.0, 0.02] * 4)
    program = quantized(by_loudness[1], "xnnpack", batches, precision={"second": "float"})
    operators = program.report.quantization.operators
    assert (operators["float"]["linear"], operators["int8"]["linear"]) == (1, 1)


def test_layer_noise_lists_the_layers_of_the_branch_taken(by_loudness):
    program = quantized(by_loudness[1], "xnnpack", at_levels(*[2.0, 0.02] * 8))
    for level, module in ((2.0, "first"), (0.02, "second")):
        (layer,) = program.verify(*at_levels(level)[0], per_layer=True).layers
        assert layer.module == module
        assert 25 < layer.snr_db < 60


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_body_gets_the_ranges_of_all_steps(target):
    def forward(self, x):
        return scan(lambda h, row: (h + row.abs(), self.first(h)), torch.zeros(8), x)

    model, batches = Layers(forward).eval(), [(randn(20, 8),) for _ in range(8)]
    program = quantized(model, target, batches)
    assert "linear" not in program.report.quantization.operators.get("float", {})
    assert_close(program.run(*batches[0]), model(*batches[0]), 0.05)


def test_the_check_mends_a_layer_in_a_branch():
    def forward(self, x):
        return cond(x[0, 0] > 0, lambda x: self.first(x + 300), self.second, (x,))

    model = Layers(forward, width=16).eval()
    model.first.bias -= 300 * model.first.weight.sum(1)
    batches = at_levels(*[1.0] * 16)
    program = quantized(model, "xnnpack", batches)
    raised = [layer for mend in program.report.quantization.mends for layer in mend.layers]
    assert any("first" in layer for layer in raised)
    for (x,) in batches:
        assert_close(program.run(x), model(x), 0.06)


def test_calibrated_four_bit_weights_in_a_loop():
    def forward(self, x):
        return scan(lambda h, row: (self.first(h + row).tanh(), h.clone()), torch.zeros(64), x)[1]

    model, batches = Layers(forward, width=64).eval(), [(randn(12, 64),) for _ in range(8)]
    program = quantized(model, "xnnpack", batches, "dynamic-int4")
    assert program.report.quantization.operators["dynamic-int4"] == {"linear": 1}
    assert_close(program.run(*batches[0]), model(*batches[0]), 0.15)


@pytest.mark.parametrize("has_limit", [False, True])
def test_a_loop_that_only_floats_end_is_not_quantized(has_limit):
    def forward(self, x):
        def goes_on(count, h, change):
            return (change > 1e-5) & (count < 30) if has_limit else change > 1e-5

        def step(count, h, change):
            new = (self.first(h) + x).tanh()
            return count + 1, new, (new - h).abs().max()

        return self.second(while_loop(goes_on, step, (tensor(0), x * 0, tensor(1.0)))[1])

    model, batches = Layers(forward).eval(), [(randn(4, 8),) for _ in range(8)]
    program = quantized(model, "xnnpack", batches)
    summary = program.report.quantization
    assert summary.operators["int8"]["linear"] == (2 if has_limit else 1)
    assert any("keep it from ending" in mend.reason for mend in summary.mends) != has_limit
    assert_close(program.run(*batches[0]), model(*batches[0]), 0.04)
