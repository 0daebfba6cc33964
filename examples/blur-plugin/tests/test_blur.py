"""Tests of the blur plugin."""

import subprocess
import sys

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import as_module, check
from lowerdeck_blur.torch_operator import blur


class BlurPool(nn.Module):
    def __init__(self, start=0):
        super().__init__()
        self.before, self.after, self.start = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1), start

    def forward(self, x):
        return self.after(blur(self.before(x))[:, :, self.start :: 2, self.start :: 2])


@pytest.mark.parametrize(("start", "stride"), [(0, 2), (1, 1)])
def test_the_delegate_blurs_only_what_is_kept(tmp_path, start, stride):
    check(BlurPool(start), randn(2, 3, 11, 12), target="xnnpack", dump_to=tmp_path)
    assert f"stride={stride})" in (tmp_path / "02-fuse-subsampling.txt").read_text()


def test_a_refusal_gives_the_rule():
    shapes = (({2: torch.export.Dim("height", min=4, max=16)},),)
    with pytest.raises(ld.UnsupportedError, match="shapes are static"):
        ld.compile(as_module(blur), (randn(1, 2, 8, 8),), "xnnpack", dynamic_shapes=shapes)


def test_the_command_line_knows_the_operator(tmp_path):
    path = tmp_path / "model.pt2"
    torch.export.save(torch.export.export(BlurPool().eval(), (randn(1, 3, 8, 8),)), path)
    command = [sys.executable, "-m", "lowerdeck", "compile", path, "-t", "xnnpack", "--strict"]
    subprocess.run(command, check=True)
    assert path.with_suffix(".pte").exists()
