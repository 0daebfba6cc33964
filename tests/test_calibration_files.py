"""Quantizing from the command line, with samples saved as people save them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lowerdeck as ld
from lowerdeck.testing import assert_close

QUANTIZE = ("compile", "model.pt2", "--target", "xnnpack", "--quantize", "int8")
SAMPLES = 12


@pytest.fixture(autouse=True)
def _model_in_folder(scorer_pt2, tmp_path):
    shutil.copy(scorer_pt2, tmp_path / "model.pt2")


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    offsets = rng.standard_normal((SAMPLES, 2, 2, 4), dtype=np.float32)
    return rng.integers(10, size=(SAMPLES, 2, 2)), offsets


@pytest.fixture(scope="module")
def expected_bytes(scorer_pt2, samples):
    batches = list(zip(*map(torch.from_numpy, samples), strict=True))
    path = scorer_pt2.with_name("int8.pte")
    ld.compile(scorer_pt2, target="xnnpack", quantize=ld.Quantize("int8", batches)).save(path)
    return path.read_bytes()


def stacked_npz_with_labels(tokens, offsets):
    np.savez_compressed("data.npz", labels=np.arange(SAMPLES), offsets=offsets, tokens=tokens)
    return ["data.npz"]


def joined_float64_fortran_npy(tokens, offsets):
    np.save("a.npy", tokens.reshape(-1, 2).astype(">i4"))
    np.save("b.npy", np.asfortranarray(offsets.reshape(-1, 2, 4), np.float64))
    return ["a.npy", "b.npy"]


def folder_of_npz(tokens, offsets):
    Path("data").mkdir()
    Path("data/._0.npz").write_text("left by an archiver")
    Path("data/README.txt").write_text("notes")
    for number, sample in enumerate(zip(tokens, offsets, strict=True)):
        np.savez(f"data/{number}.npz", *sample)
    return ["data"]


def folder_of_named_npy(tokens, offsets):
    Path("data").mkdir()
    for number in range(SAMPLES):
        np.save(f"data/tokens_{number}.npy", tokens[number])
        np.save(f"data/{number}-offsets.npy", offsets[number])
    return ["data"]


def folder_for_each_input(tokens, offsets):
    for name, array in {"tokens": tokens, "offsets": offsets}.items():
        Path("data", name).mkdir(parents=True)
        for number, sample in enumerate(array):
            np.save(f"data/{name}/{number}.npy", sample)
    return ["data"]


def calibration(paths):
    return [word for path in paths for word in ("--calibration", path)]


@pytest.mark.parametrize(
    "save",
    [
        stacked_npz_with_labels,
        joined_float64_fortran_npy,
        folder_of_npz,
        folder_of_named_npy,
        folder_for_each_input,
    ],
)
def test_every_way_of_saving_gives_the_same_file_and_results(
    cli, scorer, samples, expected_bytes, save
):
    paths = save(*samples)
    cli(*QUANTIZE, *calibration(paths))
    assert Path("model.pte").read_bytes() == expected_bytes
    results = json.loads(cli("run", "model.pte", *paths, "--json").stdout)["output_0"]
    assert_close(torch.tensor(results), scorer[0](*map(torch.from_numpy, samples)), tolerance=0.03)


def test_a_last_partial_batch_calibrates_but_does_not_run(cli, samples):
    tokens, offsets = samples
    np.savez("data.npz", tokens.reshape(-1, 2)[:5], offsets.reshape(-1, 2, 4)[:5])
    cli(*QUANTIZE, "--calibration", "data.npz")
    assert "whole batches" in cli("run", "model.pte", "data.npz", status=1).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tokens, offsets: (tokens[:0], offsets[:0]), "no samples in data.npz"),
        (lambda tokens, offsets: (tokens, offsets[..., :3]), "`offsets` must be float32[2, 2, 4]"),
        (lambda tokens, offsets: (tokens, offsets[1:]), "12 for `tokens`, 11 for `offsets`"),
        (lambda tokens, offsets: (tokens, offsets * np.nan), "`offsets` has NaN"),
        (lambda tokens, offsets: (tokens + 10, offsets), "Calibration batch 1"),
        (lambda tokens, offsets: (tokens,), "takes 2 tensors"),
    ],
    ids=["empty", "shape", "uneven", "NaN", "index", "missing"],
)
def test_bad_calibration_data_is_refused(cli, samples, change, message):
    np.savez("data.npz", *change(*samples))
    assert message in cli(*QUANTIZE, "--calibration", "data.npz", status=1).stderr
    assert not Path("model.pte").exists()


def test_options_reach_the_compiler(cli, samples):
    data = calibration(stacked_npz_with_labels(*samples))
    options = "--io", "uint8", "--ranges", "minmax", "--per-layer", "--json"
    report = json.loads(cli(*QUANTIZE, *data, *options).stdout)
    assert [port["dtype"] for port in report["inputs"]] == ["int64", "uint8"]
    assert report["inputs"][1]["scale"] == pytest.approx(np.ptp(samples[1]) / 255)
    assert report["verification"]["layers"][0]["snr_db"] > 30
    report = json.loads(cli(*QUANTIZE, *data, "--precision", "head=fp16", "--json").stdout)
    assert report["quantization"]["operators"]["fp16"] == {"linear": 1}


def test_misused_options(cli):
    assert "needs typical inputs" in cli(*QUANTIZE, status=1).stderr
    assert "needs --quantize" in cli(*QUANTIZE[:4], "--io", "int8", status=2).stderr
    assert "LAYER=SCHEME" in cli(*QUANTIZE, "--precision", "head", status=2).stderr
    Path("empty").mkdir()
    assert "holds no .npy" in cli(*QUANTIZE, "--calibration", "empty", status=1).stderr
