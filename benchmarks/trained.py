"""The accuracy of trained models after compiling, as the examples measure it."""

import os

import torch

from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Settings, Table

_DIGITS_TARGETS = ("xnnpack", "tosa", "hifi4", "ethos-u55-128", "ethos-u85-256")


def digits(settings: Settings) -> Results:
    # The examples are imported late, since their libraries take seconds to load.
    from examples import digits

    rows = in_fresh_process(digits.measure, _DIGITS_TARGETS)
    return Results([Table("Handwritten digits", rows)])


def language_model(settings: Settings) -> Results:
    return Results([in_fresh_process(_language_model_table)])


def _language_model_table() -> Table:
    from examples import language_model

    # The runtime uses all cores, so eager PyTorch gets them too.
    torch.set_num_threads(os.cpu_count() or 1)
    return Table(language_model.MODEL, language_model.measure())
