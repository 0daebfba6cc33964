"""A model past a size limit is refused with advice, and a failed save keeps the old file."""

import errno
import resource
import signal

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import limits
from lowerdeck.backend import Artifact, Memory, flatbuffer
from lowerdeck.testing import as_module


def test_too_many_operators(toy, monkeypatch):
    monkeypatch.setattr(limits, "OPERATORS", 3)
    with pytest.raises(ld.UnsupportedError, match=r"has 4 operators, and the limit is 3\."):
        ld.compile(nn.Sequential(*[nn.Tanh()] * 4), (randn(2),), "toy")


def test_a_huge_tensor(toy):
    model = as_module(lambda x: (x[:, None] * x).sum())
    with pytest.raises(ld.UnsupportedError, match="10,000,000,000 elements"):
        ld.compile(model, (randn(100_000),), "toy")


def test_a_huge_bound(toy):
    shapes = ({0: torch.export.Dim("rows", max=2**30)},)
    with pytest.raises(ld.UnsupportedError, match="Lower its sizes or their bounds"):
        ld.compile(nn.Tanh(), (randn(3, 4),), "toy", dynamic_shapes=shapes)


@pytest.mark.parametrize(("limit", "steps"), [("UNROLLED_STEPS", 12), ("LOOP_STEPS", 6)])
def test_too_many_steps(toy, monkeypatch, limit, steps):
    monkeypatch.setattr(limits, limit, steps - 1)
    with pytest.raises(ld.UnsupportedError, match=rf"(?s)take {steps} steps.*shorter chunk"):
        ld.compile(nn.GRU(2, 2, num_layers=2).eval(), (randn(6, 1, 2),), "toy")


def test_a_flatbuffer_past_2_gib_is_refused_before_it_is_copied():
    untouched = memoryview(torch.empty(2**31, dtype=torch.uint8).numpy())
    with pytest.raises(ld.UnsupportedError, match="at most 2 GiB"):
        flatbuffer.write(flatbuffer.Table(data=flatbuffer.BYTES), {"data": untouched}, b"TEST")


@pytest.fixture
def old_file(tmp_path):
    path = tmp_path / "model.bin"
    path.write_bytes(b"old")
    yield path
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"old"}


def test_an_interrupt_leaves_the_old_file_whole(old_file):
    def chunks():
        yield b"new"
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        Artifact(chunks(), Memory(0, 0, 0)).save(old_file)
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("size", [200, 1 << 20], ids=["on closing", "on writing"])
def test_running_out_of_room_leaves_the_old_file_whole(old_file, size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(ld.LowerdeckError, match="has room") as raised:
            Artifact([bytes(size)], Memory(0, 0, 0)).save(old_file)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert raised.value.__cause__.errno == errno.EFBIG
