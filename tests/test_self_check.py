"""A quantized compile checks its own result, and mends or refuses a broken one."""

import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

import lowerdeck as ld
from lowerdeck.quantize import quantizer
from lowerdeck.testing import as_module
from lowerdeck.verification import relative_error

U55 = "ethos-u55-128"


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def int8(model, example, batches, target, strict=False, **options):
    quantize = ld.Quantize("int8", batches, **options)
    return ld.compile(model.eval(), example, target, quantize=quantize, strict=strict)


def results(program, model, calls):
    """Return the file's and the model's results over consecutive calls."""
    runs = program.run, copy.deepcopy(model)
    return [torch.stack([run(*call).clone() for call in calls]) for run in runs]


def mends(program):
    return "\n".join(map(str, program.report.quantization.mends))


def file_of(program, path):
    program.save(path)
    return path.read_bytes()


class Detector(nn.Module):
    """Boxes in pixels and scores below 1, joined in one tensor."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.SiLU())
        self.sides, self.classes = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 6, 1)

    def forward(self, image):
        x = self.body(image)
        boxes, scores = self.sides(x).sigmoid() * 640, self.classes(x).sigmoid()
        return torch.cat([boxes, scores], 1).flatten(2)


class BestDetections(Detector):
    def forward(self, image):
        boxes, scores = super().forward(image).transpose(1, 2).split([4, 6], -1)
        best, flat = scores.flatten(1).topk(8)
        rows = boxes.gather(1, (flat // 6)[..., None].expand(-1, -1, 4))
        return torch.cat([rows, best[..., None], (flat % 6)[..., None].float()], -1)


def pictures(count):
    return [(randn(1, 3, 12, 12),) for _ in range(count)]


@pytest.mark.parametrize(
    ("target", "strict", "type"),
    [(U55, False, "float"), (U55, True, "16 bits"), ("tosa", False, "16 bits")],
)
def test_boxes_and_scores_are_kept_apart(target, strict, type):
    model, batches = Detector(), pictures(8)
    program = int8(model, batches[0], batches, target, strict)
    ours, theirs = results(program, model, pictures(2))
    for part in (slice(0, 4), slice(4, 10)):
        assert relative_error(ours[:, :, part], theirs[:, :, part]) < 0.03
    (mend,) = json.loads(json.dumps(program.report.to_dict()))["quantization"]["mends"]
    assert type in mend["change"]
    assert "torch.cat([boxes, scores], 1)" in mend["layers"][0]
    assert mend["layers"][0] in str(program.report)


def test_a_table_of_the_best_detections_keeps_its_scores():
    model, batches = BestDetections(), pictures(8)
    ours, theirs = results(int8(model, batches[0], batches, "ethos-u85-256"), model, pictures(2))
    assert relative_error(ours[..., 4], theirs[..., 4]) < 0.03


@pytest.mark.parametrize("choice", [{"io": "int8"}, {"precision": {"*": "int8"}}])
def test_what_the_user_chose_is_refused_rather_than_changed(choice):
    model, batches = Detector(), pictures(8)
    with pytest.raises(ld.LowerdeckError, match=r"(?s)channels 4 to 9.*`cat`.*py:\d+.*check="):
        int8(model, batches[0], batches, "tosa", **choice)
    accepted = int8(model, batches[0], batches, "tosa", check=False, **choice)
    assert not mends(accepted)
    assert not accepted.run(*batches[0])[:, 4:].any()


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_regression_with_a_large_offset_keeps_its_variation(target):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    model[2].bias.fill_(1013.0)
    batches = ((randn(32, 8),) for _ in range(8))
    program = int8(model, (torch.zeros(32, 8),), batches, target)
    ours, theirs = results(program, model, [(randn(32, 8),)])
    assert (ours - theirs).std() < 0.1 * theirs.std()
    (mend,) = program.report.quantization.mends
    assert mend.layers == ["linear  2"]


class DcBlocker(nn.Module):
    def __init__(self, keep):
        super().__init__()
        self.keep = keep
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        return x - self.mean.mul_(self.keep).add_(x * (1 - self.keep))


@pytest.mark.parametrize(("keep", "batches"), [(0.995, 600), (0.99, 20)])
def test_slow_state_moves_and_settles(keep, batches):
    model, stream = DcBlocker(keep), [(randn(4) * 0.3 + 1,) for _ in range(600)]
    program = int8(model, stream[0], iter(stream[:batches]), U55)
    assert "`mean`" in mends(program)
    assert not program.report.fallbacks
    assert relative_error(*results(program, model, stream[:300])) < 0.06


def test_a_log_spectrum_keeps_its_quiet_bands():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv1d(8, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 1))
            distances = torch.arange(33) - 4 * torch.arange(8)[:, None] - 2
            self.register_buffer("bands", (1 - distances.abs() / 4).relu())
            self.register_buffer("window", torch.hann_window(64))

        def forward(self, audio):
            power = torch.fft.rfft(audio.unfold(-1, 64, 32) * self.window).abs().square()
            return self.net((self.bands @ power.transpose(1, 2) + 1e-6).log())

    def tones(count):
        waves = (torch.sin(torch.arange(512) * (0.2 + rand(()) * 2)) for _ in range(count))
        return [((0.5 * wave + 0.03 * randn(512))[None],) for wave in waves]

    model, batches = Model(), tones(16)
    program = int8(model, batches[0], batches, U55)
    assert relative_error(*results(program, model, tones(4))) < 0.08
    assert program.report.quantization.operators["int8"]["conv"] == 2


MASKINGS = {
    "factor": lambda scores, keep: scores + (1 - keep) * -1e4,
    "subtracted": lambda scores, keep: scores - (1 - keep) * 1e9,
    "mild": lambda scores, keep: scores - (1 - keep) * 100,
    "fill": lambda scores, keep: scores.masked_fill(keep < 0.5, -1e9),
    "additive": lambda scores, bias: scores + bias,
}


@pytest.mark.parametrize("masking", MASKINGS)
def test_a_mask_that_calibration_never_used_still_masks(masking):
    def attend(x, mask):
        return MASKINGS[masking](x @ x.flip(1).transpose(1, 2) / 4, mask).softmax(-1) @ x

    def call(length):
        keep = (torch.arange(8) < length).float()[None, None]
        return randn(1, 8, 8), (1 - keep) * -1e4 if masking == "additive" else keep

    model, full = as_module(attend), [call(8) for _ in range(16)]
    program = int8(model, full[0], full, "tosa")
    assert "masked scores" in mends(program)
    assert relative_error(*results(program, model, [call(4), call(6)])) < 0.06


def small_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))


def photos(count):
    """Return smooth images between 0 and 1."""
    return [(F.interpolate(rand(1, 3, 4, 4), 16, mode="bilinear"),) for _ in range(count)]


@pytest.mark.parametrize("factor", [255, 1 / 255])
def test_calibration_in_other_units_is_refused(factor):
    batches = [(x * factor,) for (x,) in photos(8)]
    with pytest.raises(ld.LowerdeckError, match=r"`input` spans .* in the example, but .* in the"):
        int8(small_cnn(), photos(1)[0], batches, "xnnpack")


def test_calibration_on_zeros_is_refused():
    zeros = (torch.zeros(1, 3, 16, 16),)
    with pytest.raises(ld.LowerdeckError, match="all zeros"):
        int8(small_cnn(), zeros, [zeros] * 4, "xnnpack")


def test_ranges_are_widened_for_a_real_example():
    model, (x,) = small_cnn(), photos(1)[0]
    program = int8(model, (4 * x,), photos(8), "xnnpack")
    assert "cover the example" in mends(program)
    assert relative_error(*results(program, model, [(4 * x,)])) < 0.03


def test_an_example_of_noise_counts_if_the_calibration_data_is_noise_too():
    model, example = small_cnn(), (randn(1, 3, 16, 16),)
    program = int8(model, example, [(rand(1, 3, 16, 16),) for _ in range(8)], "xnnpack")
    assert relative_error(*results(program, model, [example])) < 0.03


@pytest.mark.parametrize("factor", [1, 255])
@pytest.mark.parametrize("placeholder", [torch.zeros, torch.ones, rand, randn])
def test_a_sound_model_gives_the_same_file_beside_any_placeholder(placeholder, factor, tmp_path):
    model, batches = small_cnn(), [(x * factor,) for (x,) in photos(12)]

    def refilled():
        buffer = torch.empty(1, 3, 16, 16)
        return ((buffer.copy_(x),) for (x,) in batches)

    checked = int8(model, (placeholder(1, 3, 16, 16),), refilled(), "xnnpack")
    unchecked = int8(model, batches[0], batches, "xnnpack", check=False)
    assert file_of(checked, tmp_path / "a") == file_of(unchecked, tmp_path / "b")
    assert 0 < checked.report.quantization.check.error < 0.05
    assert unchecked.report.quantization.check is None


@pytest.mark.parametrize("fill", [0, 1])
def test_constant_token_ids_are_checked_as_random_ones(fill):
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32)).eval()
    dynamic = ld.Quantize("dynamic-int8")
    constant, varied = (
        ld.compile(model, (ids,), "xnnpack", quantize=dynamic).report.quantization.check
        for ids in (torch.full((1, 8), fill), torch.arange(8)[None])
    )
    assert 0 < constant.error < 0.05
    assert 0 < varied.error < 0.05


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_ranges_that_fail_on_held_out_batches_get_headroom(target):
    model, batches = small_cnn(), photos(12)
    settled = int8(model, batches[0], batches, target)
    assert settled.report.quantization.check.held_out == 3
    assert not mends(settled)

    batches[-1] = (batches[-1][0] * 5,)
    program, louder = int8(model, batches[0], batches, target), [(batches[-1][0] * 1.6,)]
    assert "last batches exceed the ranges of the others" in mends(program)
    assert relative_error(*results(program, model, louder)) < 0.03
    unchecked = int8(model, batches[0], batches, target, check=False)
    assert relative_error(*results(unchecked, model, louder)) > 0.06


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def rows(count, size=8, factor=1):
    return [(randn(size, 8) * factor,) for _ in range(count)]


@pytest.mark.parametrize(
    ("offsets", "gain"),
    [([0.5], 0.005), ([20.0], 1), ([-20_000.0], 10), (range(1000, 1240, 10), 1)],
    ids=["below 1", "working but coarse", "as low as a mask", "many channels"],
)
def test_any_offset_leaves_a_regression_its_variation(offsets, gain):
    model, batches = mlp(8, len(offsets)), rows(8)
    model[2].weight.mul_(gain)
    model[2].bias.copy_(torch.tensor(offsets))
    program = int8(model, batches[0], batches, "xnnpack")
    ours, theirs = results(program, model, rows(4))
    assert (ours - theirs).norm() < 0.05 * (theirs - theirs.mean((0, 1))).norm()
    assert program.report.quantization.mends[0].layers == ["linear  2"]


def test_a_probability_that_hardly_moves_is_left_alone():
    model, batches = nn.Sequential(mlp(8, 1), nn.Sigmoid()), rows(8)
    model[0][2].weight.mul_(0.01)
    program = int8(model, batches[0], batches, "tosa")
    assert not mends(program)
    assert program.verify().ok


def test_one_huge_batch_does_not_hide_what_it_does_to_the_others():
    model, batches = mlp(8, 4), rows(12)
    batches[-1][0][0, 0] = 3000
    program = int8(model, batches[0], batches, "tosa")
    assert relative_error(*results(program, model, rows(2))) < 0.08
    with pytest.raises(ld.LowerdeckError, match="batch 12 is far larger than the others"):
        int8(model, batches[0], batches, "tosa", io="int8")


@pytest.mark.parametrize("factor", [1 / 4, 20])
def test_an_example_that_calibration_serves_poorly_is_mended(factor):
    model = mlp(8, 4)
    program = int8(model, rows(1)[0], rows(8, factor=factor), "xnnpack")
    assert relative_error(*results(program, model, rows(4))) < 0.08


def test_other_units_are_refused_for_a_model_that_returns_only_its_top_class():
    class TopClass(nn.Sequential):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    with pytest.raises(ld.LowerdeckError, match="cannot stand for the example"):
        int8(TopClass(*mlp(8, 10)), rows(1, 1)[0], rows(8, 1, factor=255), "xnnpack")


def test_a_mask_ahead_of_a_maximum_still_masks():
    def call(length):
        return randn(1, 16, 8), (torch.arange(16) < length).float()[None, :, None]

    model = as_module(lambda x, keep: (x + (1 - keep) * -1e4).amax(1))
    program = int8(model, call(16), [call(16) for _ in range(16)], "tosa")
    assert relative_error(*results(program, model, [call(4), call(8)])) < 0.05


def test_state_that_is_passed_in_as_zeros_is_calibrated_on_what_the_model_returns():
    model = nn.RNNCell(8, 16)
    batches = [(randn(2, 8), torch.zeros(2, 16)) for _ in range(16)]
    program = int8(model, batches[0], batches, "xnnpack")
    assert "results back as `hx`" in mends(program)
    assert relative_error(*results(program, model, [(randn(2, 8), model(*batches[0]))])) < 0.04


class GatedAverage(nn.Module):
    """An average whose rate is computed, so that the graph does not show how slow it is."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        rate = (x / 10 - 5).sigmoid()
        return x - self.mean.copy_(self.mean * (1 - rate) + rate * x)


def test_a_stream_is_replayed_whole_only_if_its_state_has_a_long_memory():
    stream = [(randn(4) * 0.1 + 1,) for _ in range(160)]
    quick = int8(DcBlocker(0.5), stream[0], stream, "tosa")
    assert quick.report.quantization.check.calls < len(stream) / 4
    slow = int8(GatedAverage(), stream[0], stream, "tosa")
    assert slow.report.quantization.check.calls == len(stream)
    assert slow.verify().ok


def test_a_running_sum_is_kept_in_16_bits():
    class RunningMean(DcBlocker):
        def __init__(self):
            super().__init__(keep=1)
            self.register_buffer("count", torch.zeros(1))

        def forward(self, x):
            return x - self.mean.add_((x - self.mean) / self.count.add_(1))

    model, stream = RunningMean(), [(randn(4) * 0.3 + 1,) for _ in range(100)]
    program = int8(model, stream[0], stream, "tosa")
    assert "`mean` and its update are kept in 16 bits" in mends(program)
    assert relative_error(*results(program, model, stream)) < 0.05


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("held", torch.zeros(2, 8))

    def write(self, x):
        return self.held.copy_(self.encode(x)).sum()

    def read(self, gain):
        return self.decode(self.held) * gain


@pytest.mark.parametrize("names", [("write", "read"), ("read", "write")])
def test_a_method_is_calibrated_on_the_state_that_another_writes(names):
    model = Memory().eval()
    batches = {"write": rows(24, 2), "read": [(1 + rand(1),)]}
    program = ld.compile(
        {name: getattr(model, name) for name in names},
        {name: batches[name][0] for name in names},
        "xnnpack",
        quantize=ld.Quantize("int8", batches),
    )
    assert program.verify().ok
    ours, theirs = [], []
    for (x,) in rows(8, 2):
        program.methods["write"].run(x)
        model.write(x)
        ours.append(program.methods["read"].run(torch.ones(1)))
        theirs.append(model.read(torch.ones(1)))
    assert relative_error(torch.stack(ours), torch.stack(theirs)) < 0.05


def test_a_dynamic_scheme_is_mended_on_made_up_inputs_and_rounds_its_weights_once(monkeypatch):
    model = nn.Sequential(nn.Linear(8, 32), nn.RMSNorm(32), nn.Linear(32, 8)).eval()
    model[1].weight[[1, 9]] *= 500
    model[2].weight[:, [1, 9]] /= 500
    rounding = mock.Mock(wraps=quantizer.round_dynamic_layers)
    monkeypatch.setattr(quantizer, "round_dynamic_layers", rounding)
    zeros = (torch.zeros(8, 8),)
    program = ld.compile(model, zeros, "xnnpack", quantize=ld.Quantize("dynamic-int8"))
    assert relative_error(*results(program, model, rows(2))) < 0.03
    assert program.report.quantization.mends[0].layers == ["linear  2"]
    assert rounding.call_count == 1


def test_the_dumps_of_a_mended_compile_show_the_mended_graph(tmp_path):
    model, batches = mlp(8, 1).eval(), rows(8)
    model[2].bias.fill_(1013.0)
    ld.compile(model, batches[0], "tosa", quantize=ld.Quantize("int8", batches), dump_to=tmp_path)
    assert "int16" in next(tmp_path.glob("*-quantize.txt")).read_text()


def test_the_command_refuses_unless_told_not_to_check(cli):
    torch.export.save(torch.export.export(small_cnn().eval(), photos(1)[0]), "model.pt2")
    np.save("raw.npy", torch.cat([x * 255 for (x,) in photos(8)]).numpy())
    command = [
        "compile",
        "model.pt2",
        "-t",
        "xnnpack",
        "--quantize",
        "int8",
        "--calibration",
        "raw.npy",
    ]
    assert "--no-check" in cli(*command, status=1).output
    assert "Checked on" not in cli(*command, "--no-check").output
