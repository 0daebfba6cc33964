"""Folders of C as firmware for QEMU's Cortex-M55, and the code on the firmware page."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn, randn

import lowerdeck as ld
from lowerdeck.testing import as_module
from models import audio, zoo
from tests import cortex_m55

U55, U65, U85 = "ethos-u55-128", "ethos-u65-256", "ethos-u85-256"
WRONG_OUTPUT = -2


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def compiled(model, inputs, target, scheme="int8", mode=None, **quantizing):
    """Compile a model of one input as C. `nn.Sequential` gives that input the name `input`."""
    options = {"format": "c", "memory_mode": mode} if "ethos" in target else {}
    quantize = scheme and ld.Quantize(scheme, [(x,) for x in inputs], **quantizing)
    module = nn.Sequential(as_module(model)).eval()
    return ld.compile(module, (inputs[0],), target, quantize=quantize, options=options)


def stored(port, x):
    return (port.type.quant.quantize(x) if port.type.quant else x).numpy().tobytes()


def assert_runs_as_on_the_host(program, inputs, folder):
    """Run the self-test, the inputs, a reset and the first input again. Return the firmware."""
    (port,), (result_port,) = program.report.inputs, program.report.outputs
    expected = [(0, stored(result_port, program.run(x))) for x in inputs]
    firmware = cortex_m55.build(program, folder)
    with cortex_m55.running(firmware, program) as device:
        assert device.self_test().status == 0
        results = [device.run(stored(port, x)) for x in inputs]
        assert device.reset().status == 0
        results.append(device.run(stored(port, inputs[0])))
    assert [(each.status, each.output) for each in results] == [*expected, expected[0]]
    assert device.npu_jobs == program.report.delegate_calls * (len(inputs) + 2)
    return firmware


class Detector(nn.Module):
    """Has state, and on U55 a lookup on the CPU between two regions."""

    def __init__(self):
        super().__init__()
        self.conv, self.table, self.head = nn.Conv1d(4, 8, 3), nn.Embedding(4, 8), nn.Linear(8, 3)
        self.register_buffer("history", torch.ones(1, 4, 2))

    def forward(self, chunk):
        window = torch.cat([self.history, chunk], 2)
        self.history.copy_(window[..., -2:])
        return self.head(self.conv(window).mean(2) + self.table(chunk[..., 0].argmax(1)))


@pytest.mark.parametrize(
    ("target", "mode", "scheme", "io"),
    [
        (U55, "Shared_Sram", "int8", None),
        (U65, "Dedicated_Sram_384KB", "int16x8", "int16"),
        (U85, "Sram_Only", "int8", "int8"),
    ],
)
def test_an_ethos_u_folder_gives_the_hosts_bits_in_the_reported_sram(
    target, mode, scheme, io, tmp_path
):
    inputs = [randn(1, 4, 5) + 9 * torch.eye(4)[step].view(1, 4, 1) for step in range(4)]
    program = compiled(Detector(), inputs, target, scheme, mode, io=io)
    sections = cortex_m55.section_sizes(assert_runs_as_on_the_host(program, inputs, tmp_path))
    in_sram = sum(size for at, size in sections.values() if at in cortex_m55.MEMORIES["SRAM"])
    assert 0 <= program.report.to_dict()["estimate"]["sram_bytes"] - in_sram < 32


@pytest.mark.parametrize(
    "name",
    [
        "ds_cnn",
        *(
            pytest.param(x, marks=pytest.mark.long)
            for x in ("resnet8", "wake_words", "autoencoder")
        ),
    ],
)
def test_zoo_models_on_ethos_u_and_on_hifis_portable_kernels(name, tmp_path):
    model, make_inputs = zoo.load(name)
    inputs = [make_inputs()[0] for _ in range(4)]
    for target in (U55, "hifi4"):
        (tmp_path / target).mkdir()
        program = compiled(model, inputs, target, io="int8")
        assert_runs_as_on_the_host(program, inputs[:1], tmp_path / target)


def test_a_float_hifi_folder_passes_its_self_test(tmp_path):
    model = nn.Sequential(nn.Conv1d(4, 6, 3), nn.GELU(), nn.LayerNorm(7), nn.Softmax(-1))
    program = compiled(model, [randn(1, 4, 9)], "hifi4", None)
    with cortex_m55.running(cortex_m55.build(program, tmp_path), program) as device:
        assert device.self_test().status == 0


@pytest.mark.long
@pytest.mark.parametrize("io", [None, "int16"])
def test_an_audio_front_end_for_hifi_passes_its_self_test(io, tmp_path):
    model = nn.Sequential(audio.SpectralGate(480), audio.LogMel(400))
    program = compiled(model, [randn(1, 800)], "hifi4", io and "int16x8", io=io)
    with cortex_m55.running(cortex_m55.build(program, tmp_path), program) as device:
        assert device.self_test().status == 0


def test_the_self_test_notices_damaged_weights(tmp_path):
    program = compiled(nn.Linear(16, 16), [randn(4, 16)], U55, io="int8")
    firmware = cortex_m55.build(program, tmp_path)
    image, constants = bytearray(firmware.read_bytes()), tmp_path / "model" / "model_constants.h"
    escaped = re.search(r'c_weights .*\n *"([^"]*)"', constants.read_text())[1]
    # The weights begin with the first channel's bias.
    image[image.index(bytes.fromhex(escaped.replace("\\x", ""))) + 1] ^= 0x40
    firmware.write_bytes(image)
    with cortex_m55.running(firmware, program) as device:
        assert device.self_test().status == WRONG_OUTPUT


ON_THE_CPU = {
    "conversions": (nn.Conv2d(3, 3, 1), (1, 3, 24, 24), {}),
    "convolution": (nn.Conv2d(16, 16, 3, padding=1), (1, 16, 12, 12), {"0": "float"}),
    "linear": (nn.Linear(128, 64), (4, 128), {"0": "float"}),
    "softmax": (nn.Softmax(-1), (16, 64), {"0": "float"}),
    "pool": (nn.MaxPool2d(3, 2), (1, 16, 16, 16), {"0": "float"}),
}


@pytest.mark.parametrize("name", ON_THE_CPU)
def test_the_cpus_cost_model_follows_the_instruction_count(name, tmp_path):
    model, shape, precision = ON_THE_CPU[name]
    program = compiled(model, [randn(shape)], U55, precision=precision)
    with cortex_m55.running(cortex_m55.build(program, tmp_path), program) as device:
        status, instructions, _ = device.self_test()
    assert status == 0
    assert 2 / 3 < program.report.to_dict()["estimate"]["cpu_cycles"] / instructions < 3 / 2


@pytest.mark.parametrize("fast_scratch_bytes", [0, 1000])
def test_the_examples_for_the_runtimes_place_the_file_and_the_cache(fast_scratch_bytes, tmp_path):
    program = compiled(nn.Linear(4, 4), [randn(1, 4)], U55)
    (tmp_path / "model.pte").write_bytes(bytes(77))
    more = [
        *(cortex_m55.EXAMPLE / "embedded_file.c", f'-DMODEL_FILE="{tmp_path / "model.pte"}"'),
        *(cortex_m55.EXAMPLE / "fast_scratch.c", f"-DFAST_SCRATCH_BYTES={fast_scratch_bytes}"),
        "-Wl,-u,model_file,-u,ethosu_fast_scratch,-u,ethosu_fast_scratch_size",
    ]
    firmware = cortex_m55.build(program, tmp_path, more)
    rows = map(
        str.split, subprocess.check_output(["arm-none-eabi-nm", firmware], text=True).splitlines()
    )
    addresses = {row[2]: int(row[0], 16) for row in rows if len(row) == 3}
    assert addresses["model_file"] in cortex_m55.MEMORIES["FLASH"][::32]
    assert addresses["model_file_end"] - addresses["model_file"] == 77
    assert {"ethosu_fast_scratch", "ethosu_fast_scratch_size"} <= addresses.keys()
    _, cache_bytes = cortex_m55.section_sizes(firmware).get(".npu_cache", (0, 0))
    assert cache_bytes == (1024 if fast_scratch_bytes else 0)


def test_the_pages_code_is_the_examples():
    page = (Path(__file__).parents[1] / "docs" / "firmware.md").read_text(encoding="utf-8")
    blocks = re.findall(r"(?s)```(?:c|cpp|ld)\n(.*?)```", page)
    sources = [path.read_text() for path in cortex_m55.EXAMPLE.iterdir()]
    assert blocks
    assert [block for block in blocks if not any(block in text for text in sources)] == []
