"""Models that PT2E has quantized import with their scales kept."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.verification import relative_error

pytestmark = pytest.mark.filterwarnings("ignore")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.head = nn.Linear(8 * 4 * 4, 32)

    def forward(self, x):
        x = self.stem(x)
        x = nn.functional.max_pool2d(x + self.depthwise(x), 2)
        return self.head(x.flatten(1))


def pt2e(model, *, training=False, fold=True, **config):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization.pt2e import move_exported_model_to_eval, quantize_pt2e

    torch.manual_seed(0)
    x = torch.randn(4, 3, 8, 8)
    settings = xnnpack.get_symmetric_quantization_config(is_qat=training, **config)
    prepare = quantize_pt2e.prepare_qat_pt2e if training else quantize_pt2e.prepare_pt2e
    prepared = prepare(
        torch.export.export(model.train(training), (x,)).module(),
        xnnpack.XNNPACKQuantizer().set_global(settings),
    )
    optimizer = torch.optim.SGD(prepared.parameters(), lr=0.01)
    for _ in range(3):
        loss = prepared(torch.randn_like(x)).square().mean()
        if training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    converted = quantize_pt2e.convert_pt2e(prepared, fold_quantize=fold)
    return torch.export.export(move_exported_model_to_eval(converted), (x,)), x


def output_scale(exported):
    return exported.graph.output_node().args[0][0].args[1]


@pytest.mark.parametrize(
    "options",
    [
        {"is_per_channel": True},
        {"is_per_channel": False},
        {"is_per_channel": True, "training": True},
        {"is_per_channel": True, "fold": False},
        {"is_per_channel": True, "act_qmin": -64, "act_qmax": 63},
    ],
    ids=["calibrated", "per_tensor", "trained", "unfolded", "narrow_range"],
)
def test_static_scales_are_kept(options):
    exported, x = pt2e(Block(), **options)
    program = ld.compile(exported, target="xnnpack", strict=True)
    summary = program.report.quantization
    assert summary.operators["int8"].items() >= {"conv": 2, "linear": 1, "add": 1}.items()
    assert summary.conversions == 2
    # With the same scales, integer kernels differ from PyTorch's simulation only in rounding ties.
    steps = (program.run(x) - exported.module()(x)).abs() / output_scale(exported)
    assert steps.max() < 1.01
    assert (steps > 0.5).float().mean() < 0.1


def test_dynamic_layers_keep_their_weights():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.GELU(), nn.Linear(64, 32))
    exported, x = pt2e(model, is_per_channel=True, is_dynamic=True)
    program = ld.compile(exported, target="xnnpack", strict=True)
    assert program.report.quantization.operators["dynamic-int8"] == {"linear": 2}
    assert relative_error(program.run(x), exported.module()(x).detach()) < 0.02


def test_integer_io_takes_the_models_scales():
    exported, _ = pt2e(Block(), is_per_channel=True)
    program = ld.compile(exported, target="xnnpack", quantize=ld.Quantize("int8", io="int8"))
    assert program.report.to_dict()["outputs"][0]["scale"] == pytest.approx(output_scale(exported))
    assert program.report.quantization.conversions == 0
    assert program.verify().outputs[0].error < 0.01


def test_a_saved_model_compiles_without_torchao(tmp_path):
    torch.export.save(pt2e(Block(), is_per_channel=True)[0], tmp_path / "model.pt2")
    script = (
        "import sys, lowerdeck as ld\n"
        "program = ld.compile('model.pt2', target='xnnpack')\n"
        "assert 'int8' in program.report.quantization.operators\n"
        "assert not {'torchao', 'executorch'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
