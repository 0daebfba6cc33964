"""The generated C gives the host's results on a 32-bit Xtensa core under QEMU.

That core has no FPU, its `char` is unsigned, and its unaligned loads trap. It is not a HiFi core,
so it runs the stand-ins and not nnlib.
"""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld
from models import audio

COMPILER, EMULATOR = "xtensa-lx106-elf-gcc", "qemu-xtensa"
FLAGS = ["-std=c99", "-O2", "-mlongcalls", "-Wall", "-Wextra", "-Werror"]

# The self-test leaves its outputs in the arena.
MAIN = """
#include "model.h"

int write_bytes(const void *data, int count);

int main(void)
{
    static unsigned char arena[MODEL_ARENA_BYTES] __attribute__((aligned(MODEL_ALIGNMENT)));
    const int status = model_self_test(arena, sizeof arena);
    write_bytes(model_output_0(arena), MODEL_OUTPUT_0_BYTES);
    return status;
}
"""


class Listener(nn.Module):
    """A model with convolutions, pools, cached attention, norms, tables and a recurrent cell."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(3, 8, 3, 1, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)
        self.norm, self.mix, self.cell = nn.LayerNorm(8), nn.Linear(8, 8), nn.GRUCell(8, 8)
        self.embed = nn.Embedding(5, 8)
        self.register_buffer("cache", randn(1, 9, 8))

    def forward(self, image, position):
        x = self.stem(image).relu()
        x = F.avg_pool2d(F.max_pool2d(x + F.hardswish(self.depthwise(x)), 2), 2)
        x = self.norm(x.flatten(2).transpose(1, 2))
        self.cache.index_copy_(1, position % 9, x.mean(1, keepdim=True))
        x = (x @ self.cache.mT).softmax(-1) @ self.cache * F.gelu(self.mix(x))
        return torch.cat([x[0], self.cell(x[0, :1], self.embed(position))]).log_softmax(-1)


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    return torch.export.export(Listener().eval(), (randn(1, 3, 12, 12), torch.tensor([3])))


def on_xtensa(program, folder, dtype):
    """Run a program's self-test under QEMU, and return its exit status and first output."""
    program.save(folder / "model")
    (folder / "main.c").write_text(MAIN)
    sources = [Path(__file__).parent / "xtensa/runtime.c", folder / "main.c", *folder.glob("*/*.c")]
    link = ["-nostartfiles", "-static", "-lm", "-o", folder / "model.elf"]
    subprocess.run([COMPILER, *FLAGS, "-I", folder / "model", *sources, *link], check=True)
    done = subprocess.run([EMULATOR, "-cpu", "lx106", folder / "model.elf"], capture_output=True)
    return done.returncode, torch.frombuffer(bytearray(done.stdout), dtype=dtype)


@pytest.mark.usefixtures("cc")
@pytest.mark.parametrize(
    ("scheme", "io", "rounding"),
    [("int8", "int8", "double"), ("uint8", "uint8", "single"), ("int16x8", "int16", "double")],
)
def test_integer_results_equal_the_hosts(exported, tmp_path, scheme, io, rounding):
    inputs = exported.example_inputs[0]
    quantize = ld.Quantize(scheme, [inputs], io=io)
    program = ld.compile(
        exported, target="hifi4", quantize=quantize, options={"rounding": rounding}
    )
    assert not any("f32" in name for name in program.report.kernel_calls)
    quant = program.report.outputs[0].type.quant
    status, output = on_xtensa(program, tmp_path, quant.dtype)
    assert status == 0
    assert len(output.unique()) > 20
    assert torch.equal(output, quant.quantize(program.run(*inputs)).flatten())


@pytest.mark.usefixtures("cc")
def test_floats_are_close_to_the_hosts(exported, tmp_path):
    program = ld.compile(exported, target="hifi5")
    status, output = on_xtensa(program, tmp_path, torch.float32)
    assert status == 0
    torch.testing.assert_close(output, program.run(*exported.example_inputs[0]).flatten())


@pytest.mark.usefixtures("cc")
@pytest.mark.parametrize("io", [pytest.param(None, marks=pytest.mark.long), "int16"])
def test_transforms_and_a_streaming_step_pass_their_self_test(tmp_path, io):
    model = nn.Sequential(audio.SpectralGate(480), audio.LogMel(400), audio.streaming_tcn(40, 5))
    inputs = (randn(1, 320),)
    quantize = io and ld.Quantize("int16x8", [inputs], io=io, check=False)
    program = ld.compile(model.eval(), inputs, "hifi4", quantize=quantize)
    assert on_xtensa(program, tmp_path, torch.int16)[0] == 0
