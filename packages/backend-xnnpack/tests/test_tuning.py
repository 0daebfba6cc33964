"""Tuning by timing, and saved choices. The files really run, but a test decides what they take."""

import contextlib
import importlib.util
import json
import random
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from torch import nn, randn

import lowerdeck as ld
from lowerdeck import testing
from lowerdeck.backend import Remote
from lowerdeck.cli.commands import main
from lowerdeck_xnnpack.speed import stripes
from lowerdeck_xnnpack.tuning import passes, search, timer, variants, verdicts

HOST = {"tune_for": "host"}
ROUNDS = 40


@dataclass
class Machine:
    """Stands in for the clock. Each form's time is 1, unless it is listed."""

    times: dict = field(default_factory=dict)
    in_model: dict = field(default_factory=dict)
    """Times that hold only in the whole model, and not in an excerpt."""
    noise: float = 0.0
    call_factors: object = None
    """Given a file's forms and a call, returns a further factor on that call's time."""
    now: float = 0.0
    files: list = field(default_factory=list)

    def seconds(self, variant, is_model, call):
        times = self.times | (self.in_model if is_model else {})
        forms = [choice.form for choice in variant.choices.made.values()]
        factor = self.call_factors(forms, call) if self.call_factors else 1
        return factor * sum(times.get(form, 1) for form in forms) / 1000


class _SharedRuntime(timer._Runtime):
    def __init__(self):
        self._programs = {}


@pytest.fixture
def machine(monkeypatch, tmp_path_factory):
    fake, compiled, noise = Machine(), {}, np.random.default_rng(0)
    compile_ = variants.Variants._compile

    def recording(self, like, module, decide):
        variant = compile_(self, like, module, decide)
        compiled[id(variant.artifact)] = variant, module is self._compilation.module
        fake.now += 0.1
        return variant

    class FakeTimer(timer.Timer):
        def load(self, artifact, calls):
            loaded = super().load(artifact, calls)
            fake.files.append([fake.seconds(*compiled[id(artifact)], call) for call in calls])
            self.times[loaded.number] = fake.files[-1]
            return loaded

        def race(self, files, seconds, limit, warm=True):
            fake.now += max(min(seconds, limit), 0)
            times = np.array([[self.times[each.number]] * ROUNDS for each in files])
            return times * noise.lognormal(0, fake.noise, times.shape)

    @contextlib.contextmanager
    def open_timer(threads, seconds):
        opened = FakeTimer(Remote(_SharedRuntime), tmp_path_factory.mktemp("files"))
        opened.times = {}
        yield opened

    monkeypatch.setattr(variants.Variants, "_compile", recording)
    monkeypatch.setattr(passes, "open_timer", open_timer)
    for module in (passes, search):
        monkeypatch.setattr(module, "monotonic", lambda: fake.now)
    return fake


def small_cnn(width=4):
    """A strided layer, whose forms are few, and one that Winograd's method applies to."""
    layers = nn.Conv2d(2, 4, 2, stride=2), nn.Tanh(), nn.Conv2d(4, width, (3, 1)), nn.ReLU()
    return nn.Sequential(*layers), randn(1, 2, 12, 8)


def compiled(model, x, **options):
    return ld.compile(model, (x,), "xnnpack", options=options)


def forms_of(program, kind="convolution"):
    sites = program.report.to_dict()["choices"]["sites"]
    return [site["form"] for site in sites if site["kind"] == kind]


def bytes_of(program, folder):
    program.save(folder / "model.pte")
    return (folder / "model.pte").read_bytes()


def test_a_winner_may_bring_sites_of_its_own(machine, monkeypatch):
    monkeypatch.setattr(stripes, "_LARGE_BYTES", 1 << 13)
    monkeypatch.setattr(stripes, "_STRIPE_BYTES", 1 << 13)
    machine.times = {"whole": 12}
    layers = nn.Conv2d(2, 16, 1), nn.Tanh(), nn.Conv2d(16, 2, 2)
    model, x = nn.Sequential(*layers), randn(1, 2, 40, 8)
    program = testing.check(model, x, target="xnnpack", options=HOST)
    assert forms_of(program, "stripes")[0].startswith("stripes-")


def test_each_layer_gets_its_fastest_form_and_the_report_says_so(machine):
    machine.times = {"patches": 0.8, "winograd-4x1": 0.5}
    program = testing.check(*small_cnn(), target="xnnpack", options=HOST)
    assert forms_of(program) == ["patches", "winograd-4x1"]
    assert "timed on 1 thread; 1.54 times as fast as the default forms." in str(program.report)
    assert "convolution  2  winograd-4x1  instead of direct" in str(program.report)


@pytest.mark.parametrize(
    "settings",
    [
        {"times": {"patches": 0.995}},
        {"times": {"patches": 0.97}, "noise": 0.3},
        {"times": {"patches": 0.5}, "in_model": {"patches": 1.5}},
    ],
    ids=["tiny_win", "within_noise", "wins_only_alone"],
)
def test_without_a_clear_win_in_the_whole_model_the_file_is_the_default(
    machine, settings, tmp_path
):
    vars(machine).update(settings)
    model, x = small_cnn()
    tuned = compiled(model, x, **HOST, winograd=False)
    assert bytes_of(tuned, tmp_path) == bytes_of(compiled(model, x), tmp_path)
    assert "nothing was measurably faster" in str(tuned.report)


def test_a_runner_up_that_is_faster_in_the_whole_model_is_taken(machine):
    machine.times = {"winograd-4x1": 0.5, "winograd-2x1": 0.55}
    machine.in_model = {"winograd-4x1": 0.9}
    assert forms_of(compiled(*small_cnn(), **HOST, patches=False)) == ["winograd-2x1"]


def test_a_form_that_is_less_accurate_is_not_taken(machine):
    machine.times = {"winograd-4x1": 0.5}
    conv = nn.Conv2d(1, 1, (3, 1), bias=False)
    conv.weight.data = torch.tensor([1.0, 0, -1]).view(1, 1, 3, 1)
    # The direct form cancels the offset exactly, and Winograd's method only up to rounding.
    x = 1e4 + randn(1, 1, 6, 4)
    assert forms_of(compiled(conv, x, **HOST, assume_finite=True)) == ["direct"]


@pytest.mark.parametrize("seconds", [0.05, 1, 2.5])
def test_the_search_ends_within_its_budget(machine, seconds):
    machine.times = {"patches": 0.5}
    program = testing.check(
        *small_cnn(), target="xnnpack", options=HOST | {"tune_seconds": seconds}
    )
    assert machine.now <= max(seconds, 0.1) + 1e-9
    assert "`tune_seconds` ended the search early" in str(program.report)


def test_a_runtime_that_outlasts_the_budget_is_stopped(monkeypatch):
    # The third reading sets the watchdog, with no time left.
    readings = iter([0, 0, 5 + passes._GRACE_SECONDS])
    monkeypatch.setattr(passes, "monotonic", lambda: next(readings, 10))
    program = compiled(*small_cnn(), **HOST, tune_seconds=5)
    assert forms_of(program) == ["direct", "direct"]
    assert "`tune_seconds` ended the search early" in str(program.report)


def test_examples_on_which_the_file_fails_are_an_error(machine):
    class Once(FillsUp):
        def forward(self, x):
            self.position.add_(5)
            return super().forward(x)

    with pytest.raises(ld.LowerdeckError, match="could not time the model on its example inputs"):
        compiled(Once(), randn(1, 2, 4, 4), **HOST)


def test_options_and_size_limit_the_forms(machine, tmp_path):
    machine.times = {"patches": 0.8, "winograd-4x1": 0.5, "unrolled": 0.1}
    model, x = small_cnn()
    assert forms_of(compiled(model, x, **HOST, winograd=False)) == ["patches", "patches"]
    small = [ld.compile(model, (x,), "xnnpack", optimize="size", options=o) for o in (HOST, {})]
    assert bytes_of(small[0], tmp_path) == bytes_of(small[1], tmp_path)
    rnn, x = nn.RNN(2, 2), randn(3, 1, 2)
    assert forms_of(compiled(rnn, x, **HOST), "recurrence") == ["unrolled"]
    assert forms_of(compiled(rnn, x, **HOST, loop_steps=True), "recurrence") == []


def test_a_first_layer_is_not_given_a_form_that_spreads_infinity(machine):
    machine.times = {"winograd-2x2": 0.1}
    assert forms_of(compiled(nn.Conv2d(2, 2, 3), randn(1, 2, 6, 6), **HOST)) == ["direct"]


@pytest.mark.parametrize(("when_large", "form"), [(1, "patches"), (3, "direct")])
def test_a_dynamic_model_must_not_get_slower_at_another_size(machine, when_large, form):
    machine.times = {"patches": 0.5}
    machine.call_factors = lambda forms, call: (
        when_large if "patches" in forms and len(call.inputs[0]) == 5 else 1
    )
    x, shapes = randn(2, 2, 4, 4), ({0: torch.export.Dim("batch", min=1, max=5)},)
    settings = {"dynamic_shapes": shapes, "then": [(x[:1],)], "options": HOST}
    program = testing.check(nn.Conv2d(2, 2, 2), x, target="xnnpack", **settings)
    assert forms_of(program) == [form]


class Streaming(nn.Module):
    """Has state, two methods, and a convolution inside a branch."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(2, 2, 2), nn.Conv2d(2, 2, (1, 3), padding=(0, 1))
        self.register_buffer("total", torch.zeros(1, 2, 4, 3))

    def push(self, x):
        self.total.add_(self.first(x))
        return self.total * 2

    def pull(self, x):
        y = torch.cond(x.sum() > 0, self.second, torch.neg, (x,))
        return y + self.total.mean()


def test_state_several_methods_and_branches(machine):
    machine.times = {"patches": 0.5}
    model, x = Streaming(), torch.rand(1, 2, 5, 4)
    methods = {"push": model.push, "pull": model.pull}
    program = ld.compile(methods, dict.fromkeys(methods, (x,)), "xnnpack", options=HOST)
    assert forms_of(program) == ["patches", "patches"]
    assert program.verify().ok


def test_a_quantized_model_keeps_its_scales(machine):
    machine.times = {"patches": 0.5, "direct": 0.8}
    model, x = small_cnn()
    int8 = ld.Quantize("int8", [(x,)], precision={"2": "float"})
    tuned, plain = (
        ld.compile(model, (x,), "xnnpack", quantize=int8, options=o) for o in (HOST, {})
    )
    assert (forms_of(tuned, "stem"), forms_of(tuned)) == (["direct"], ["patches"])
    torch.testing.assert_close(tuned.run(x), plain.run(x))


class FillsUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 2)
        self.register_buffer("position", torch.zeros(1, dtype=torch.long))
        self.register_buffer("cache", torch.zeros(5, 2, 3, 3))

    def forward(self, x):
        self.cache.index_copy_(0, self.position, self.conv(x))
        self.position.add_(1)
        return self.cache.sum(0)


def test_real_timing_from_the_command_line_on_a_cache_that_fills_up(tmp_path, monkeypatch):
    """Whatever the clock says, the file must be right, and its choices must give it again."""
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(FillsUp(), (randn(1, 2, 4, 4),)), "model.pt2")
    for arguments in (
        "-o tuned.pte --verify -O tune_for=host -O tune_threads=1 -O save_choices=forms.json",
        "-o again.pte -O load_choices=forms.json",
    ):
        result = CliRunner().invoke(main, f"compile model.pt2 --target xnnpack {arguments}")
        assert result.exit_code == 0, result.output
        assert "timed on 1 thread" in result.output
    assert (tmp_path / "tuned.pte").read_bytes() == (tmp_path / "again.pte").read_bytes()


@pytest.fixture
def no_runtime(monkeypatch):
    """Return a function that hides ExecuTorch."""
    find = importlib.util.find_spec

    def find_others(name, *args):
        return None if name == "executorch" else find(name, *args)

    return lambda: monkeypatch.setattr(importlib.util, "find_spec", find_others)


def test_saved_choices_give_the_same_bytes_without_a_runtime(machine, no_runtime, tmp_path):
    machine.times = {"patches": 0.8, "winograd-2x1": 0.5}
    (model, x), path = small_cnn(), tmp_path / "forms.json"
    tuned = bytes_of(compiled(model, x, **HOST, save_choices=path), tmp_path)
    no_runtime()
    assert tuned != bytes_of(compiled(model, x), tmp_path)
    assert tuned == bytes_of(compiled(model, x, load_choices=str(path)), tmp_path)
    assert tuned == bytes_of(compiled(model, x, **HOST, load_choices=path), tmp_path)
    retrained = compiled(small_cnn()[0], x, load_choices=path)
    assert forms_of(retrained) == ["patches", "winograd-2x1"]
    assert f"read from {path}; timed on 1 thread" in str(retrained.report)
    with pytest.raises(ld.LowerdeckError, match=r"`tune_for=host` needs.*\[run\].*`load_choices`"):
        compiled(model, x, **HOST)


@pytest.fixture
def saved(tmp_path):
    compiled(*small_cnn(), save_choices=tmp_path / "forms.json")
    return tmp_path / "forms.json"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: text.replace('"form": "direct"', '"form": "fft"'), "'fft' is not one of"),
        (lambda text: text.replace('"sites"', '"site"'), "is damaged: it lacks 'sites'"),
        (lambda text: json.dumps(json.loads(text) | {"sites": [3]}), "is damaged"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "has version 2"),
        (lambda text: '{"version": 1, "sites": []}', "is not a choices file"),
        (lambda text: "", "is not a choices file"),
    ],
)
def test_a_damaged_or_foreign_file_is_refused(saved, change, message):
    saved.write_text(change(saved.read_text()))
    with pytest.raises(ld.LowerdeckError, match=message):
        compiled(*small_cnn(), load_choices=saved)


def test_a_stale_file_is_refused_and_nothing_is_saved(saved):
    before, (model, x) = saved.read_bytes(), small_cnn()
    for other, options, message in (
        (small_cnn(width=5)[0], {}, "no choice for the convolution at module 2"),
        (model[:1], {}, "a choice for a convolution that this compile lacks"),
        (model, {"winograd": False}, "has the forms direct, patches, and the file chose among"),
    ):
        with pytest.raises(ld.LowerdeckError, match=f"does not fit this compile: .*{message}"):
            compiled(other, x, load_choices=saved, save_choices=saved, **options)
    assert (list(saved.parent.iterdir()), saved.read_bytes()) == ([saved], before)


def test_a_failed_compile_saves_no_choices(machine, tmp_path):
    class Sorts(nn.Module):
        def forward(self, x):
            return F.conv2d(x, torch.ones(1, 1, 2, 2)).cumsum(3).argsort()

    options = HOST | {"save_choices": tmp_path / "forms.json"}
    with pytest.raises(ld.UnsupportedError):
        ld.compile(Sorts(), (randn(1, 1, 4, 4),), "xnnpack", strict=True, options=options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (HOST | {"tune_seconds": 0}, "`tune_seconds` cannot be 0"),
        (HOST | {"tune_seconds": "nan"}, "`tune_seconds` cannot be nan"),
        (HOST | {"tune_threads": 0}, "`tune_threads` cannot be 0"),
        ({"tune_seconds": 5}, "applies only with `tune_for=host`"),
        ({"load_choices": "absent.json"}, "Cannot read the choices file absent.json"),
        ({"load_choices": "."}, "Cannot read the choices file"),
        ({"save_choices": "absent/forms.json"}, "Cannot write the choices file"),
        ({"save_choices": "."}, "Cannot write the choices file"),
        ({"save_choices": "notes.txt"}, "would replace notes.txt, which is not a choices file"),
    ],
)
def test_bad_options_are_refused(options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(ld.LowerdeckError, match=message):
        compiled(nn.ReLU(), randn(2), **options)


def test_noise_alone_is_hardly_ever_taken_for_a_win():
    noise, pick = np.random.default_rng(0), random.Random(0)
    races = (noise.lognormal(0, 0.2, (2, pick.randint(1, 200))) for _ in range(1000))
    assert sum(verdicts.Ratio.of(*times).is_faster for times in races) < 20


def test_every_form_of_attention_and_of_a_recurrence(check_every_form):
    q = randn(1, 2, 130, 4)
    reports = check_every_form("attention", F.scaled_dot_product_attention, q, q + 1, q * 2)
    assert list(reports) == ["whole", "by-head"]
    assert reports["by-head"].memory.scratch_bytes < reports["whole"].memory.scratch_bytes
    for layer in (nn.LSTM(2, 3), nn.GRU(2, 3)):
        assert list(check_every_form("recurrence", layer, randn(3, 1, 2))) == ["loop", "unrolled"]
    reports = check_every_form("gates", nn.GRU(2, 3), randn(3, 1, 2))
    assert reports["shared"].arithmetic != reports["separate"].arithmetic
