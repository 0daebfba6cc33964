"""The options for tuning, and the passes that load, time and save a compilation's choices."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

import click

from lowerdeck import LowerdeckError
from lowerdeck.backend import Compilation, Option
from lowerdeck.passes import Pass, Pipeline
from lowerdeck_xnnpack import runtime
from lowerdeck_xnnpack.speed.processors import HOST, TUNE_FOR
from lowerdeck_xnnpack.tuning import choices_file
from lowerdeck_xnnpack.tuning.choices_file import ChoicesFile
from lowerdeck_xnnpack.tuning.search import Outcome, Search
from lowerdeck_xnnpack.tuning.timer import open_timer
from lowerdeck_xnnpack.tuning.variants import Variants

_DEFAULT_SECONDS, _DEFAULT_THREADS, _MOST_THREADS = 60, 1, 1024
_GRACE_SECONDS = 1
"""How long the last race may overrun the budget, before the runtime is killed."""

_SECONDS = Option(
    "tune_seconds",
    click.FloatRange(min=0, min_open=True),
    f"The most seconds that `tune_for=host` adds to a compile; {_DEFAULT_SECONDS} if not given.",
)
_THREADS = Option(
    "tune_threads",
    click.IntRange(1, _MOST_THREADS),
    f"The number of threads on which `tune_for=host` times; {_DEFAULT_THREADS} if not given.",
)
_SAVE = Option(
    "save_choices",
    click.Path(path_type=Path, readable=False),
    "A JSON file to write, with the form that each layer got.",
)
_LOAD = Option(
    "load_choices",
    click.Path(path_type=Path, readable=False),
    "A file from `save_choices`. Its forms are used, and nothing is timed.",
)

OPTIONS = [_SECONDS, _THREADS, _SAVE, _LOAD]


def add_passes(pipeline: Pipeline[Compilation]) -> None:
    """Insert the passes. Call this last, so that tuning comes before every rewrite that asks."""
    pipeline.insert_before("split", Pass("load-choices", _load))
    # Quantizing again for each form would take too long, and would change the scales.
    for earlier, name, is_quantized in (("split", "tune", False), ("quantize", "tune-late", True)):
        pipeline.insert_after(earlier, Pass(name, _tuning(name, is_quantized)))
    pipeline.insert_after("serialize", Pass("save-choices", _save))


def _option(compilation: Compilation, option: Option) -> Any:
    return compilation.options.get(option.name)


def _needs_timing(compilation: Compilation) -> bool:
    return _option(compilation, TUNE_FOR) == HOST and not _option(compilation, _LOAD)


def _load(compilation: Compilation) -> None:
    """Check the options before any slow work, and take the forms from a file if one is given."""
    for option in (_SECONDS, _THREADS):
        if (value := _option(compilation, option)) is None:
            continue
        if math.isnan(value):
            raise LowerdeckError(f"The option `{option.name}` cannot be nan. {option.help}")
        if _option(compilation, TUNE_FOR) != HOST:
            raise LowerdeckError(f"The option `{option.name}` applies only with `tune_for=host`.")
    if path := _option(compilation, _SAVE):
        choices_file.check_writable(path)
    if _needs_timing(compilation):
        runtime.require_installed(
            "`tune_for=host`", "Or use `load_choices`, with a file saved where it is installed."
        )
    if path := _option(compilation, _LOAD):
        saved, choices = ChoicesFile.read(path), compilation.choices
        choices.decide = lambda site, nodes: saved.forms.get(site, site.default)
        choices.basis = saved.basis or "estimated"


def _tuning(name: str, is_quantized: bool) -> Callable[[Compilation], None]:
    def run(compilation: Compilation) -> None:
        if _needs_timing(compilation) and bool(compilation.scheme) == is_quantized:
            _tune(compilation, compilation.pipeline.after(name))

    return run


def _tune(compilation: Compilation, remaining: Pipeline[Compilation]) -> None:
    deadline = monotonic() + (_option(compilation, _SECONDS) or _DEFAULT_SECONDS)
    threads = _option(compilation, _THREADS) or _DEFAULT_THREADS
    untuned = {**compilation.options, TUNE_FOR.name: TUNE_FOR.default, _SAVE.name: None}
    variants = Variants(replace(compilation, options=untuned), remaining)
    default = variants.of_model({})
    outcome = Outcome({}, None, is_complete=not default.choices.made)
    if default.choices.made and monotonic() < deadline:
        try:
            with open_timer(threads, deadline + _GRACE_SECONDS - monotonic()) as timer:
                outcome = Search(variants, default, timer, deadline).run()
        except LowerdeckError as error:
            if monotonic() < deadline:
                raise LowerdeckError(
                    f"`tune_for=host` could not time the model on its example inputs. {error}\n"
                    "  Give examples on which the model can be called repeatedly, or do not tune."
                ) from error
    compilation.choices.decide = lambda site, nodes: outcome.forms.get(site, site.default)
    compilation.choices.basis = _describe(outcome, threads)


def _describe(outcome: Outcome, threads: int) -> str:
    result = (
        f"{outcome.speed_up:.2f} times as fast as the default forms"
        if outcome.speed_up
        else "nothing was measurably faster than the default forms"
    )
    shortfall = "" if outcome.is_complete else f"; `{_SECONDS.name}` ended the search early"
    return f"timed on {threads} thread{'s' * (threads > 1)}; {result}{shortfall}"


def _save(compilation: Compilation) -> None:
    choices = compilation.choices
    if loaded := _option(compilation, _LOAD):
        ChoicesFile.read(loaded).check_matches(choices)
    if path := _option(compilation, _SAVE):
        choices_file.write(path, choices)
    if loaded:
        choices.basis = f"read from {loaded}; {choices.basis}"
