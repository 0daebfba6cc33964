"""Profiles, the HTML report, and raising the precision of layers to reach `snr_goal`."""

import ast
import json
import re
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import lowerdeck as ld

HOSTILE = "<img src=x onerror=alert(1)>&amp;"


class Lopsided(nn.Module):
    """A model with nearly all of its work in one layer, whose name needs escaping in HTML."""

    def __init__(self):
        super().__init__()
        self.light, self.last = nn.Linear(8, 512), nn.Linear(512, 4)
        self.add_module(HOSTILE, nn.Linear(512, 512))

    def forward(self, x):
        return self.last(getattr(self, HOSTILE)(self.light(x).relu()).tanh())


@pytest.fixture(scope="module")
def lopsided():
    torch.manual_seed(0)
    x = randn(64, 8)
    exported = torch.export.export(Lopsided().eval(), (x,))
    return lambda target, scheme=None: ld.compile(
        exported, target=target, quantize=scheme and ld.Quantize(scheme, [(x,)])
    )


@pytest.mark.parametrize("scheme", [None, "int8", "dynamic-int8"])
def test_each_timed_node_is_attributed_to_its_layer(lopsided, scheme):
    profile = lopsided("xnnpack", scheme).profile()
    assert (profile.unit, profile.basis) == ("seconds", "Measured on this machine.")
    products = {each.module for each in profile.layers if "Fully Connected" in each.kernels}
    assert products == {"light", HOSTILE, "last"}
    assert sum(each.cost for each in profile.layers) == pytest.approx(profile.total)


def test_kernels_and_the_steps_of_a_loop_are_timed():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.gru = nn.Embedding(9, 8), nn.GRU(8, 8)

        def forward(self, tokens):
            return self.gru(self.embed(tokens))[0].cumsum(0)

    profile = ld.compile(Reader().eval(), (torch.tensor([[1], [5], [2]]),), "xnnpack").profile()
    kernels = {each.op: each.kernels for each in profile.layers}
    assert "cumsum.out" in kernels["cumsum"]
    assert "Sigmoid" in kernels["gru"]
    assert "test_profiles_and_reports.py" in str(profile)


@pytest.mark.parametrize("target", ["ethos-u55-128", "hifi4"])
def test_other_devices_get_an_estimate_that_says_so(lopsided, target):
    profile = lopsided(target, "int8").profile()
    assert (profile.unit, profile.layers[0].module) == ("cycles", HOSTILE)
    assert "An estimate." in str(profile)


def test_tosa_has_no_cost(lopsided):
    with pytest.raises(ld.LowerdeckError, match="no cost until a toolchain compiles it"):
        lopsided("tosa").profile()


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.mark.parametrize("target", ["xnnpack", "tosa", "ethos-u85-256", "hifi5"])
def test_the_html_report_is_self_contained_and_escapes_names(lopsided, target, tmp_path):
    lopsided(target, "int8").save_report(tmp_path / "model.html")
    page = Page(tmp_path / "model.html")
    assert {"What runs where", "Time", "Memory", "Quantization noise", HOSTILE} <= set(page.texts)
    assert "polygon" in page.tags
    assert not {"img", "script", "link"} & page.tags
    assert not {"src", "href"} & page.attributes


def test_from_the_command_line(cli, scorer_pt2, tmp_path):
    assert "embedding" in cli("profile", scorer_pt2, "-t", "xnnpack").stdout
    profile = json.loads(cli("profile", scorer_pt2, "-t", "hifi4", "--json").stdout)
    assert (profile["unit"], profile["layers"][0]["module"]) == ("cycles", "head")

    cli("compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", "--report", "m.html")
    assert "Left off the target" in Page(tmp_path / "m.html").texts
    assert "Give the .pt2" in cli("profile", "m.pte", "-t", "xnnpack", status=2).output
    clash = cli(
        "compile", scorer_pt2, "-t", "xnnpack", "-o", "m.pte", "--report", "m.pte", status=2
    )
    assert "overwrite" in clash.output


class OneWeakLayer(nn.Module):
    """A model whose layer `loud` has a huge unused weight in each row, which coarsens the rest."""

    def __init__(self):
        super().__init__()
        self.first, self.loud = nn.Linear(16, 16), nn.Linear(16, 16)
        self.after, self.last = nn.Linear(16, 16), nn.Linear(16, 16)
        self.requires_grad_(False)
        self.loud.weight[:, 0] = 20

    def forward(self, x):
        return self.last(self.after(self.loud(F.pad(self.first(x)[:, 1:], (1, 0)))))


@pytest.fixture(scope="module")
def weak():
    torch.manual_seed(0)
    batches = [(randn(32, 16),) for _ in range(4)]
    return torch.export.export(OneWeakLayer().eval(), batches[0]), batches


@pytest.mark.parametrize("target", ["xnnpack", "tosa"])
def test_a_goal_raises_only_the_weak_layers_and_says_how(weak, target, tmp_path):
    exported, batches = weak

    def compiled(**settings):
        quantize = ld.Quantize("int8", iter(batches), **settings)
        return ld.compile(exported, target=target, quantize=quantize)

    tuned = compiled(snr_goal=28)
    plain = compiled(check=False)
    assert plain.verify().outputs[0].snr_db < 20 < 27 < tuned.verify().outputs[0].snr_db
    printed = ast.literal_eval(re.search(r"precision=(\{.*\})", str(tuned.report))[1])
    assert "loud" in printed
    assert set(printed) <= {"loud", "after"}
    tuned.save(tmp_path / "tuned")
    compiled(precision=printed).save(tmp_path / "again")
    assert (tmp_path / "tuned").read_bytes() == (tmp_path / "again").read_bytes()


def test_a_goal_that_is_met_changes_nothing_and_one_out_of_reach_is_an_error(weak):
    exported, batches = weak
    easy = ld.compile(exported, target="tosa", quantize=ld.Quantize("int8", batches, snr_goal=1))
    assert not easy.report.quantization.precision
    with pytest.raises(ld.LowerdeckError, match="No choice of layers gives 90 dB"):
        ld.compile(exported, target="tosa", quantize=ld.Quantize("int8", batches, snr_goal=90))


def test_a_goal_counts_outputs_that_are_as_negative_as_an_attention_mask():
    layer, batches = nn.Linear(16, 8), [(3000 * randn(8, 16),) for _ in range(4)]
    nn.init.constant_(layer.bias, -20_000)
    quantize = ld.Quantize("int8", batches, snr_goal=70)
    program = ld.compile(layer, batches[0], "xnnpack", quantize=quantize)
    assert program.verify().outputs[0].snr_db > 70


def test_a_goal_takes_calibration_by_method(weak):
    exported, batches = weak
    quantize = ld.Quantize("int8", {"forward": iter(batches)}, snr_goal=1)
    assert ld.compile(exported, target="tosa", quantize=quantize).report.quantization.snr_db > 1


def test_a_goal_refuses_one_tensor_as_calibration(weak):
    quantize = ld.Quantize("dynamic-int8", randn(32, 16), snr_goal=1)
    with pytest.raises(ld.LowerdeckError, match="is a list of batches"):
        ld.compile(weak[0], target="xnnpack", quantize=quantize)


def test_a_goal_without_calibration_is_measured_on_the_examples(cli, weak):
    torch.export.save(weak[0], "weak.pt2")
    options = ["--quantize", "dynamic-int8", "--snr-goal", 35, "--verify", "--json"]
    document = json.loads(cli("compile", "weak.pt2", "-t", "xnnpack", *options).stdout)
    assert document["quantization"]["precision"] == {"loud": "float"}
    assert document["verification"]["outputs"][0]["snr_db"] >= 35
