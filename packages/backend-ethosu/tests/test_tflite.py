"""The format `tflite`, beside the file that Vela's own command writes for the same model."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck import tflite
from lowerdeck.ir import ops

U55, U65 = "ethos-u55-128", "ethos-u65-256"


def saved(path, target, io="int8", **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 8, 3)).eval()
    image = torch.rand(1, 3, 16, 16).to(memory_format=torch.channels_last)
    quantize = ld.Quantize("int8", [(image,)], io=io)
    program = ld.compile(model, (image,), target, quantize=quantize, options=options)
    program.save(path)
    return program.report


def structure(path):
    """Return what the runtime's operator and Arm's driver depend on in a file with one region."""
    (subgraph,) = tflite.read_model(path.read_bytes()).subgraphs
    (operator,) = subgraph.operators
    commands, weights, scratch, fast_scratch, *inputs = operator.inputs
    assert (inputs, operator.outputs) == (subgraph.inputs, subgraph.outputs)
    for x in (*inputs, *operator.outputs):
        assert 0 <= x.offset - scratch.offset <= scratch.type.max_bytes - x.type.max_bytes
    data = path.read_bytes()
    assert data.index(commands.data) % 16 == data.index(weights.data) % 16 == 0
    return {
        "operator": (operator.name, operator.custom_options),
        "memory": [(x.name, x.type.dtype, x.data is None) for x in operator.inputs[:4]],
        "scratch offset": scratch.offset,
        "has a cache": fast_scratch is not scratch,
        "ports": [(x.name, x.type.dtype, x.type.shape) for x in (*inputs, *operator.outputs)],
        "input scale": inputs[0].type.quant,
        # The driver's header names the NPU's configuration and version.
        "header": bytes(commands.data[:16]),
    }


@pytest.mark.parametrize(
    "target", [U55, U65, pytest.param("ethos-u85-256", marks=pytest.mark.long)]
)
def test_the_file_has_the_structure_of_velas_own(target, tmp_path):
    settings = saved(tmp_path / "ours.tflite", target, format="tflite").settings
    saved(tmp_path / "plain.tflite", "tflite-micro")
    command = [
        *(sys.executable, "-m", "ethosu.vela", tmp_path / "plain.tflite", "--output-dir", tmp_path),
        *("--accelerator-config", target, "--config", "Arm/vela.ini"),
        *("--system-config", settings["system_config"], "--memory-mode", settings["memory_mode"]),
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert structure(tmp_path / "ours.tflite") == structure(tmp_path / "plain_vela.tflite")


def test_the_report_gives_the_operators_to_register_and_an_arena_of_whole_cache_lines(tmp_path):
    text = str(saved(tmp_path / "model.tflite", U55, io=None, format="tflite"))
    for line in ("resolver.AddEthosU();", "resolver.AddQuantize();", "alignas(32)"):
        assert line in text


def test_the_cache_overlaps_no_tensor_in_case_the_driver_has_no_fast_memory(tmp_path):
    saved(tmp_path / "model.tflite", U65, io=None, format="tflite")
    (subgraph,) = tflite.read_model((tmp_path / "model.tflite").read_bytes()).subgraphs
    *others, cache = sorted(
        (x for x in subgraph.tensors() if x.offset is not None), key=lambda x: x.offset
    )
    assert cache.name == "scratch_fast"
    assert all(x.offset + x.type.max_bytes <= cache.offset for x in others)


def test_an_int64_that_outgrows_the_runtimes_int32_fails_the_call():
    class Clock(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("samples", torch.tensor([2**31 - 20000]))

        def forward(self, x):
            return x.relu(), self.samples.add_(16000).clone()

    x = torch.randn(4)
    quantize, options = ld.Quantize("int8", [(x,)]), {"format": "tflite"}
    program = ld.compile(Clock().eval(), (x,), U55, quantize=quantize, options=options)
    assert program.run(x)[1] == 2**31 - 4000
    with pytest.raises((ld.LowerdeckError, ops.CheckFailedError)):
        program.run(x)
