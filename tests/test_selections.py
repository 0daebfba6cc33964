"""Models that select rows by their values: in `verify`, under quantization and on a phone."""

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.testing import assert_close
from models.cases import CASES


def detector():
    case = CASES["boxes_above_threshold"]()
    return case.model, [case.make_inputs() for _ in range(16)]


def with_scores_of(model, level):
    """Return an input for which every row's score has this logit."""
    weight, bias = model.head.weight[4], model.head.bias[4]
    return (weight * (level - bias) / weight.square().sum()).repeat(40, 1)


def test_verify_states_both_shapes_if_a_float_model_selects_other_rows():
    class Model(nn.Module):
        def forward(self, x):
            return x[x > (0 if torch.compiler.is_exporting() else 1)]

    result = ld.compile(Model(), (torch.arange(5.0),), "xnnpack").verify()
    assert not result.ok
    assert "FAILED: its shape is [4], and PyTorch's is [3]" in str(result)


@pytest.mark.parametrize("scheme", ["int8", pytest.param("dynamic-int8", marks=pytest.mark.long)])
def test_a_quantized_model_may_select_a_few_other_rows(scheme):
    model, batches = detector()
    program = ld.compile(model, batches[0], "xnnpack", quantize=ld.Quantize(scheme, batches))
    assert set(program.report.quantization.operators) - {"float"}
    result = program.verify(ld.Dataset(batches * 2 + [(torch.randn(40, 12),) for _ in range(30)]))
    assert result.ok, result
    assert result.outputs[0].unmatched_rows > 0
    for x in (batches[0][0], with_scores_of(model, -1.0)):
        assert program.verify(x, per_layer=True).ok


class NarrowBand(nn.Module):
    """Selects by a band of scores that is narrower than one step of 8 bits."""

    def __init__(self):
        super().__init__()
        self.body, self.score = nn.Linear(12, 12), nn.Linear(12, 1)

    def forward(self, x):
        return self.body(x)[(self.score(x)[:, 0] * 997).sin() > 0]


def test_a_quantization_that_breaks_the_selection_is_mended_or_fails_verify():
    torch.manual_seed(0)
    model, batches = NarrowBand().eval(), [(torch.randn(40, 12),) for _ in range(8)]
    unchecked = ld.Quantize("int8", batches, check=False)
    assert "selects other rows" in str(
        ld.compile(model, batches[0], "xnnpack", quantize=unchecked).verify()
    )
    mended = ld.compile(model, batches[0], "xnnpack", quantize=ld.Quantize("int8", batches))
    assert mended.report.quantization.mends
    assert mended.verify().ok


def test_a_goal_is_measured_on_the_rows_that_both_models_select():
    model, batches = detector()
    quantize = ld.Quantize("int8", batches, snr_goal=25)
    assert (
        ld.compile(model, batches[0], "xnnpack", quantize=quantize).report.quantization.snr_db > 25
    )


def test_no_row_and_all_rows_on_a_phone(on_phone):
    model, batches = detector()
    program = ld.compile(model, batches[0], "xnnpack")
    for x in (with_scores_of(model, -9.0), batches[1][0], with_scores_of(model, 9.0)) * 2:
        assert_close(program.run(x), model(x))
