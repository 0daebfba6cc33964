"""Whole models and the conformance cases, through C++'s `Module` with the phones' settings.

The quick tests take the small models and a seeded sample of the cases. `./dev long` takes all of
them, on more processors and on other releases of the runtime.
"""

import random

import pytest
import torch
from torch import nn

import lowerdeck as ld
from lowerdeck.backend import Site
from lowerdeck.testing import Conformance, assert_close, check
from models import zoo
from models.cases import CASES
from models.llama import Llama, decode_step
from phone.process import Settings
from phone.runner import running_on

QUICK_SETTINGS = [Settings(), Settings("cortex-a76")]
LONG_SETTINGS = [
    Settings("cortex-a53"),
    Settings(release="1.6.0"),
    Settings("cortex-a76", release="1.6.0"),
    Settings(release="1.4.1"),
    Settings(release="1.2.0"),
]
SMALL_MODELS = ["ds_cnn", "resnet8", "wake_words", "autoencoder", "rnnt", "baby_llama", "lstm"]
SAMPLED_OPERATORS = 12


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.fixture(scope="module", params=[n if n in SMALL_MODELS else long(n) for n in zoo.ZOO])
def model_name(request):
    return request.param


@pytest.fixture(scope="module", params=[None, "int8", long("dynamic-int8"), long("fp16")])
def compiled(request, model_name):
    """Return a zoo model's program, its calls, PyTorch's results, and the tolerance."""
    model, make_inputs = zoo.load(model_name)
    calls = [make_inputs()]
    if isinstance(model, Llama):
        calls = [decode_step(model.config, position) for position in range(3)]
    quantize = request.param and ld.Quantize(request.param, calls)
    program = ld.compile(model, calls[0], "xnnpack", quantize=quantize)
    expected = [model(*inputs) for inputs in calls]
    if not quantize:
        return program, calls, expected, 1e-4
    # Processors round differently, so one may lose twice what the pip wheel's runtime loses.
    errors = [output.error for output in program.verify(*calls[0]).outputs]
    return program, calls, expected, 2 * max(errors)


@pytest.fixture(params=[*QUICK_SETTINGS, *map(long, LONG_SETTINGS)], ids=str)
def phone(request, phone_with):
    return phone_with(request.param)


def test_zoo_model(compiled, phone, tmp_path):
    program, calls, expected, tolerance = compiled
    program.save(tmp_path / "model.pte")
    with phone.open(tmp_path / "model.pte", "mapping") as module:
        assert_close([module.run("forward", *inputs) for inputs in calls], expected, tolerance)
    (tmp_path / "model.pte").unlink()


@pytest.mark.parametrize(
    ("form", "outputs", "window"), [("indirect", 40, 1), ("full_tile", 24, 3), ("pairs", 16, 3)]
)
def test_a_form_that_timing_picks_on_x86(phone, monkeypatch, form, outputs, window):
    monkeypatch.setattr(Site, "default", form)
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv2d(6, outputs, window), nn.ReLU()), torch.randn(1, 6, 7, 10)
    with running_on(phone):
        program = check(model, x, target="xnnpack", options={"assume_finite": True})
    assert [choice.form for choice in program.report.choices.made.values()] == [form]


def test_a_padded_max_pool_keeps_its_padding_and_its_nan(phone):
    torch.manual_seed(0)
    x = torch.randn(2, 5, 8, 6)
    x[0, 1, 7, 5] = torch.nan
    with running_on(phone):
        check(nn.MaxPool2d(3, 1, 1), x, target="xnnpack")


FLOAT_CASES = [
    n for n, build in CASES.items() if (build().target, build().scheme) == ("xnnpack", None)
]


@pytest.mark.long
@pytest.mark.parametrize("name", FLOAT_CASES)
def test_known_hard_case(name, phone):
    case, reference = CASES[name](), CASES[name]().model
    calls = [case.make_inputs() for _ in range(case.calls)]
    calls += [case.other_inputs()] if case.other_inputs else []
    program = ld.compile(case.model, calls[0], "xnnpack", dynamic_shapes=case.dynamic_shapes)
    with running_on(phone):
        assert_close([program.run(*x) for x in calls], [reference(*x) for x in calls])


class _OnPhone(Conformance):
    """The conformance kit on one phone. It caches outcomes by class, so each phone has a class."""

    target = "xnnpack"
    settings: Settings

    @pytest.fixture(autouse=True)
    def _run_on_phone(self, phone_with):
        with running_on(phone_with(self.settings)):
            yield


class _Sample(_OnPhone):
    cases = 1
    random_graphs = 2
    seed = 1

    @classmethod
    def _operators(cls, scheme):
        names = super()._operators(scheme)
        return sorted(random.Random(cls.__name__).sample(names, SAMPLED_OPERATORS))


for _scheme in ("float32", "int8"):
    for _settings in (*QUICK_SETTINGS, *LONG_SETTINGS):
        _members = {"settings": _settings, "quantize": _scheme}
        _suffix = f"[{_settings}-{_scheme}]"
        _whole = type(f"TestConformance{_suffix}", (_OnPhone,), {**_members, "random_graphs": 25})
        globals()[_whole.__name__] = pytest.mark.long(_whole)
        if _settings in QUICK_SETTINGS:
            globals()[f"TestSample{_suffix}"] = type(f"TestSample{_suffix}", (_Sample,), _members)
