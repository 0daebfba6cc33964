"""The accuracy of trained models after compiling, as the examples measure it."""

import os

import torch

from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table, at_most

_DIGITS_TARGETS = ("xnnpack", "tosa", "hifi4", "ethos-u55-128", "ethos-u85-256")
_SCORED_TOKENS = 2048
_LANGUAGE_MODEL_TARGETS = {
    "dynamic-int8, calibrated": (1.01, 145, 180),
    "dynamic-int4": (1.22, 94, 180),
    "dynamic-int4, calibrated": (1.07, 94, 180),
}
"""The limits on each file's perplexity over float, its megabytes, and the seconds to compile it."""


def digits(settings: Settings) -> Results:
    # The examples are imported late, since their libraries take seconds to load.
    from examples import digits

    rows = in_fresh_process(digits.measure, _DIGITS_TARGETS)
    return Results([Table("Handwritten digits", rows)])


def language_model(settings: Settings) -> Results:
    return in_fresh_process(_language_model)


def _language_model() -> Results:
    from examples.language_model import EAGER, MODEL, VARIANTS, measure, table_rows

    # The runtime uses all cores, so eager PyTorch gets them too.
    torch.set_num_threads(os.cpu_count() or 1)
    found = measure(list(dict.fromkeys([*VARIANTS, *_LANGUAGE_MODEL_TARGETS])), _SCORED_TOKENS)
    targets = []
    for name, (ratio, size, seconds) in _LANGUAGE_MODEL_TARGETS.items():
        each, title = found[name], f"SmolLM2, {name}"
        assert each.file_bytes
        assert each.compile_seconds
        over_float = each.perplexity / found[EAGER].perplexity
        targets += [
            at_most(f"{title}: perplexity over float", over_float, ratio),
            at_most(f"{title}: MB", each.file_bytes / 1e6, size),
            at_most(f"{title}: seconds to compile", each.compile_seconds, seconds),
        ]
    return Results([Table(MODEL, table_rows(found))], targets)
