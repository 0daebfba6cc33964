"""`verify` on quantized programs that are broken, and on data sets, in Python and by command."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.data import DataLoader, TensorDataset

import lowerdeck as ld


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def int8(model, batches, target="xnnpack"):
    return ld.compile(model.eval(), batches[0], target, quantize=ld.Quantize("int8", batches))


def test_a_detector_fails_when_its_scores_are_lost():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.box, self.score = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 3, 1)

        def forward(self, image, prior):
            return torch.cat([self.box(image).sigmoid() * 640, self.score(prior).sigmoid()], 1)

    batches = [(randn(1, 8, 8, 8), randn(1, 8, 8, 8) / 4) for _ in range(8)]
    program = ld.compile(Head(), batches[0], "xnnpack", quantize=ld.Quantize("int8", batches))
    assert program.verify().ok
    (output,) = program.verify(batches[0][0], randn(1, 8, 8, 8) * 4).outputs
    assert output.error < 0.05
    assert not output.ok
    assert output.reason.startswith("channels 4 to 6 of axis 1")


def test_a_regression_fails_when_it_returns_one_constant():
    model = nn.Linear(8, 1)
    model.bias.data.fill_(1013.0)
    program = int8(model, [(randn(32, 8) * 500,) for _ in range(8)])
    assert program.verify().ok
    result = program.verify(randn(32, 8) / 4)
    assert result.outputs[0].snr_db > 40
    assert "FAILED: it is constant" in str(result)


def unchecked(model, batches, target):
    """Return an int8 program that the compile has not mended. Its batches can be read only once."""
    quantize = ld.Quantize("int8", iter(batches), check=False)
    return ld.compile(model.eval(), batches[0], target, quantize=quantize)


def test_one_number_is_judged_over_the_calibration_batches():
    model = nn.Linear(8, 1)
    model.bias.data.fill_(1013.0)
    (output,) = unchecked(model, [(randn(1, 8),) for _ in range(8)], "xnnpack").verify().outputs
    assert output.error < 0.01
    assert not output.ok
    assert "calibration data" in output.reason


def test_one_number_that_lies_near_zero_by_chance_passes():
    model = nn.Linear(8, 1, bias=False)
    program, x = int8(model, [(randn(1, 8),) for _ in range(16)]), randn(1, 8)
    weight = model.weight.detach()
    x -= (x @ weight.T - 1e-3) * weight / weight.square().sum()
    (output,) = program.verify(x).outputs
    assert output.error > 0.5
    assert output.ok


def test_the_noise_table_counts_numbers_that_are_as_low_as_a_mask():
    model = nn.Linear(8, 4)
    model.bias.data.fill_(-20_000.0)
    program = unchecked(model, [(randn(8, 8) * 1000,) for _ in range(4)], "xnnpack")
    result = program.verify(per_layer=True)
    assert result.layers[0].snr_db == pytest.approx(result.outputs[0].snr_db, abs=1)


def test_a_deep_bfloat16_model_is_compared_in_float32():
    layers = [nn.Linear(32, 32) for _ in range(24)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=0.4)
    model = nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))
    result = ld.compile(model.bfloat16().eval(), (randn(4, 32).bfloat16(),), "xnnpack").verify()
    assert result.ok
    assert str(result).startswith("Matches PyTorch in float32")


class DcBlocker(nn.Module):
    def __init__(self, rate=0.01):
        super().__init__()
        self.rate = rate
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return x - self.mean.mul_(1 - self.rate).add_(x * self.rate)


def test_a_slow_average_that_stalls_fails_on_the_calibration_stream():
    stream = [(randn(4) * 0.1 + 1,) for _ in range(1200)]
    (output,) = unchecked(DcBlocker(0.001), stream, "ethos-u55-128").verify().outputs
    assert output.error < 0.02
    assert not output.ok
    assert "1200 calls on the calibration data" in output.reason


def test_state_is_judged_over_the_whole_stream():
    centred = [(randn(4),) for _ in range(200)]
    program = int8(DcBlocker(), centred, "ethos-u55-128")
    assert program.verify().ok
    # The average of this stream leaves the range that the state was given.
    shifted = [(randn(4) * 0.3 + 1.5,) for _ in range(300)]
    assert program.verify(*shifted[0]).ok
    assert not program.verify(ld.Dataset(shifted)).ok


@pytest.fixture(scope="module")
def classifier():
    """Return a model, its int8 program for batches of 4, and 42 samples with their labels."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
    samples = randn(42, 16)
    labels = model(samples).argmax(1)
    labels[:6] = (labels[:6] + 1) % 10
    return model, int8(model, [(randn(4, 16),) for _ in range(64)]), samples, labels


def run_all(program, samples):
    return torch.cat([program.run(x) for x in torch.cat([samples, samples[:2]]).split(4)])[:42]


def test_a_badly_calibrated_classifier_fails():
    model = nn.Linear(200, 200)
    model.weight.data, model.bias.data = torch.eye(200), torch.zeros(200)
    program = int8(model, [(randn(1, 200).clamp(-2, 2),) for _ in range(16)])
    samples = randn(30, 200).scatter(1, torch.randint(150, 200, (30, 1)), 4.5)
    (output,) = program.verify(ld.Dataset(samples.split(1))).outputs
    assert output.error < 0.3
    assert output.top1_agreement < 0.2
    assert not output.ok


def test_the_measures_are_those_of_the_files_own_results(classifier):
    model, program, samples, labels = classifier
    result = program.verify(ld.Dataset(samples.split(4), labels), per_layer=True)
    actual, expected = run_all(program, samples), model(samples).detach()
    assert result.ok
    assert result.calls == 11
    assert result.layers
    (output,), (accuracy,) = result.outputs, result.metrics
    error = (actual - expected).norm() / expected.norm()
    assert output.error == pytest.approx(error.item(), rel=1e-3)
    assert output.top1_agreement == (actual.argmax(1) == expected.argmax(1)).sum().item() / 42
    assert output.cosine == pytest.approx(F.cosine_similarity(actual, expected).mean().item())
    divergence = F.kl_div(actual.log_softmax(1), expected.softmax(1), reduction="batchmean")
    assert output.kl_divergence == pytest.approx(divergence.item(), rel=0.05)
    assert (accuracy.name, accuracy.pytorch) == ("top-1 accuracy", 36 / 42)
    assert accuracy.compiled == (actual.argmax(1) == labels).sum().item() / 42
    for text in ("top-1 agreement", "cosine", "KL divergence", "top-1 accuracy", "0.8571"):
        assert text in str(result)


@pytest.mark.parametrize(
    "dataset",
    [
        lambda x, y: ld.Dataset(DataLoader(TensorDataset(x, y), batch_size=4)),
        lambda x, y: ld.Dataset(((each,) for each in x.split(4)), iter(y.split(4))),
        lambda x, y: ld.Dataset(x.split(4), y.numpy().astype("uint8")),
        lambda x, y: ld.Dataset(x.split(4), y.tolist()),
        lambda x, y: ld.Dataset(
            {"input": a, "labels": b} for a, b in zip(x.split(4), y.split(4), strict=True)
        ),
    ],
    ids=["loader", "generators", "array", "list", "dicts"],
)
def test_labels_come_in_the_usual_forms(classifier, dataset):
    _, program, samples, labels = classifier
    assert program.verify(dataset(samples, labels)).metrics[0].pytorch == 36 / 42


def test_a_metric_gets_all_results_in_the_models_structure():
    class Two(nn.Module):
        def forward(self, data):
            return {"total": data.sum(1), "best": data.argmax(1)}

    def metric(outputs, labels):
        return {"rows": len(outputs["best"]), "gap": (outputs["total"] - labels).abs().max()}

    samples = randn(6, 5)
    program = ld.compile(Two(), (), "xnnpack", kwargs={"data": samples[:2]})
    assert program.verify(data=samples[2:4]).ok
    result = program.verify(ld.Dataset(samples.split(2), samples.sum(1) + 1, metric=metric))
    assert result.ok
    assert [(each.name, round(each.compiled, 3)) for each in result.metrics] == [
        ("rows", 6),
        ("gap", 1),
    ]
    assert result.outputs[1].top1_agreement == 1
    (default,) = program.verify(ld.Dataset(samples.split(2), samples.sum(1) + 2)).metrics
    assert (default.name, default.compiled) == ("mean absolute error", pytest.approx(2))


def test_without_labels_a_metric_compares_with_pytorch(classifier):
    _, program, samples, _ = classifier
    (metric,) = program.verify(ld.Dataset(samples.split(4), metric=F.l1_loss)).metrics
    assert metric.name == "l1_loss"
    assert 0 == metric.pytorch < metric.compiled < 0.01


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (lambda x, y: ld.Dataset(x), "samples.split"),
        (lambda x, y: ld.Dataset([]), "is empty"),
        (lambda x, y: ld.Dataset([x[:4], x[:4, :3]]), "Batch 2 .* must be"),
        (lambda x, y: ld.Dataset([x[:4] * torch.nan]), "Batch 1 .* NaN"),
        (lambda x, y: ld.Dataset(x.split(4), y[:40]), "40 labels.* 42 predictions"),
        (lambda x, y: ld.Dataset(x.split(4), ["cat"] * 42), "Give a `metric`"),
        (lambda x, y: ld.Dataset(x.split(4), 3), "`labels` is a tensor"),
        (lambda x, y: ld.Dataset(x.split(4), metric="f1"), "`metric` is a function"),
        (lambda x, y: ld.Dataset(x.split(4), metric=lambda a: a), "metric fails .TypeError"),
        (lambda x, y: ld.Dataset(x.split(4), metric=torch.sub), "must return one number"),
    ],
)
def test_a_bad_data_set_is_refused(classifier, dataset, message):
    _, program, samples, labels = classifier
    with pytest.raises(ld.LowerdeckError, match=message):
        program.verify(dataset(samples, labels))


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_shows_on_a_terminal(classifier, is_terminal, capsys, monkeypatch):
    _, program, samples, _ = classifier
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    program.verify(ld.Dataset(samples.split(4)))
    shown = capsys.readouterr().err
    assert ("Verifying" in shown and "0/11" in shown) if is_terminal else not shown


def test_the_command_line_verifies_on_files(cli, classifier):
    model, _, samples, labels = classifier
    torch.export.save(torch.export.export(model, (samples[:4].clone(),)), "model.pt2")
    np.savez("test.npz", input=samples.numpy(), labels=labels.numpy())
    np.save("large.npy", samples.numpy() * 20)
    Path("scores.py").write_text(
        "def rows(outputs, labels):\n    return len(outputs + labels[0])\n"
    )
    command = "compile", "model.pt2", "-t", "xnnpack", "--quantize", "int8"
    command += "--calibration", "test.npz"
    data = "--verify-on", "test.npz", "--labels", "test.npz"

    assert "FAILED" in cli(*command, "--verify-on", "large.npy", status=1).stdout
    assert not Path("model.pte").exists()
    assert "top-1 accuracy" in cli(*command, *data).stdout
    found = json.loads(cli(*command, *data, "--metric", "scores.py:rows", "--json").stdout)
    assert found["verification"]["metrics"] == [{"name": "rows", "pytorch": 42, "compiled": 42}]
    assert found["verification"]["outputs"][0]["top1_agreement"] > 0.9

    assert "needs --verify-on" in cli(*command, "--labels", "test.npz", status=2).stderr
    assert "FILE.py:FUNCTION" in cli(*command, *data, "--metric", "rows", status=2).stderr
    assert "no function" in cli(*command, *data, "--metric", "scores.py:f1", status=1).stderr
    assert "Cannot load" in cli(*command, *data, "--metric", "gone.py:f1", status=1).stderr
    cli(*command, "--verify-on", "large.npy", "-o", "large.npy", status=2)
