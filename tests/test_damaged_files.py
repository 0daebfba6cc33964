"""Seeded damage to each kind of file: the commands give a clear error, or the right answer."""

import contextlib
import json
import random
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import lowerdeck as ld
from lowerdeck.cli import main

CHECKSUM_TAG = b"LWDSEAL1"
MOST_BYTES = 50 << 20


def damaged_copies(data, count, seed=0):
    rng = random.Random(seed)
    for _ in range(count):
        copy, start = bytearray(data), rng.randrange(len(data))
        match rng.choice(["cut", "flip", "flip", "large number", "noise", "zeros"]):
            case "cut":
                del copy[start:]
            case "flip":
                copy[start] ^= 1 << rng.randrange(8)
            case "large number":
                copy[start & ~3 : (start & ~3) + 4] = rng.choice([b"\xff\xff\xff\x7f", b"\xff" * 4])
            case "noise":
                copy[start : start + 32] = rng.randbytes(32)
            case "zeros":
                copy[start : start + 200] = bytes(200)
        yield bytes(copy)


def outcome(*arguments):
    """Run a command and return its output, or None if it fails with a short, clean error."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert "Traceback" not in result.output
    if result.exit_code == 0:
        return result.stdout
    assert result.exit_code == 1
    assert result.stderr.startswith("Error: ")
    assert len(result.stderr) < 1000
    return None


@contextlib.contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MOST_BYTES
    finally:
        tracemalloc.stop()


@pytest.fixture
def files(scorer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, inputs, _ = scorer
    ld.compile(model, inputs, "xnnpack").save("good.pte")
    ld.compile(model, inputs, "tosa").save("good.tosa")
    ld.compile(model, inputs, "litert").save("good.tflite")
    np.savez("good.npz", *(x.numpy() for x in inputs))
    np.savez_compressed("packed.npz", *(x.numpy() for x in inputs))


@pytest.mark.parametrize("suffix", [".pte", ".tosa", ".tflite"])
def test_our_own_files_never_give_a_wrong_answer(files, suffix):
    right, path = outcome("run", f"good{suffix}", "good.npz"), Path(f"bad{suffix}")
    assert right
    for data in damaged_copies(Path(f"good{suffix}").read_bytes(), 150):
        path.write_bytes(data)
        assert outcome("run", path, "good.npz") in (None, right)


@pytest.mark.parametrize("suffix", [".pte", ".tosa", ".tflite"])
def test_files_without_our_checksum_are_read_safely(files, suffix):
    path, without_checksum = (
        Path(f"bad{suffix}"),
        Path(f"good{suffix}").read_bytes().replace(CHECKSUM_TAG, bytes(8)),
    )
    refusals = 0
    with little_memory():
        for data in damaged_copies(without_checksum, 200):
            path.write_bytes(data)
            refusals += outcome("inspect", path) is None
    assert 50 < refusals < 200


def test_an_arena_of_absurd_size_is_never_allocated(files):
    arena = json.loads(outcome("inspect", "good.pte", "--json"))["arena_bytes"]
    data = Path("good.pte").read_bytes().replace(CHECKSUM_TAG, bytes(8))
    sizes = np.array([0, arena], "<i8").tobytes()
    Path("bad.pte").write_bytes(data.replace(sizes, np.array([0, 1 << 34], "<i8").tobytes(), 1))
    assert "far more memory" in CliRunner().invoke(main, ["run", "bad.pte", "good.npz"]).stderr


@pytest.mark.parametrize("name", ["good.npz", "packed.npz"])
def test_inputs(files, name):
    right = outcome("run", "good.pte", name)
    with little_memory():
        for data in damaged_copies(Path(name).read_bytes(), 100):
            Path("bad.npz").write_bytes(data)
            assert outcome("run", "good.pte", "bad.npz") in (None, right)


def test_an_array_that_claims_more_than_its_file_holds(files):
    with Path("huge.npy").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 30,)}
        np.lib.format.write_array_header_1_0(file, header)
    with little_memory():
        assert outcome("run", "good.pte", "huge.npy") is None


def test_exported_models(files, scorer_pt2, capfd):
    command = ["compile", "-t", "xnnpack", "-o", "out.pte"]
    assert outcome(*command, scorer_pt2)
    right = Path("out.pte").read_bytes()
    for data in damaged_copies(scorer_pt2.read_bytes(), 120):
        Path("bad.pt2").write_bytes(data)
        outcome(*command, "bad.pt2")
        assert Path("out.pte").read_bytes() == right
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("is_zipped", [True, False])
def test_the_error_for_a_checkpoint_says_how_to_export(cli, scorer, is_zipped):
    torch.save(scorer[0].state_dict(), "model.pt2", _use_new_zipfile_serialization=is_zipped)
    error = cli("compile", "model.pt2", "-t", "xnnpack", status=1).stderr
    assert "torch.export.save(torch.export.export(" in error
    assert "is a checkpoint" in error
