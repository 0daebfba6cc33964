"""The command-line options that verify a compiled model on a data set."""

from __future__ import annotations

import pkgutil
import runpy
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lowerdeck import plugins
from lowerdeck.cli.options import EXISTING_PATH, combined
from lowerdeck.errors import LowerdeckError

if TYPE_CHECKING:
    from lowerdeck.dataset import Dataset

_LABEL_NAMES = ("labels", "label", "targets", "target", "y")

dataset_options = combined(
    click.option(
        "--verify-on",
        type=EXISTING_PATH,
        multiple=True,
        help="Verify on a data set: a .npy or .npz file, or a folder of them. May be repeated.",
    ),
    click.option(
        "--labels",
        type=EXISTING_PATH,
        multiple=True,
        help="The right answers for --verify-on, in the same order. May be repeated.",
    ),
    click.option(
        "--metric",
        metavar="FILE.py:FUNCTION",
        help="A function of the outputs and the labels, to report for --verify-on.",
    ),
)


def to_dataset(
    models: Sequence[Path], verify_on: Sequence[Path], labels: Sequence[Path], metric: str | None
) -> Dataset | None:
    """Return the `Dataset` that the options describe, with its files loaded."""
    if not verify_on:
        if labels or metric:
            raise click.UsageError(f"--{'labels' if labels else 'metric'} needs --verify-on.")
        return None
    if len(models) > 1:
        raise click.UsageError("Several methods can be verified on a data set only from Python.")

    from lowerdeck.cli.samples import load_calls
    from lowerdeck.dataset import Dataset
    from lowerdeck.frontend.aten.importer import import_program
    from lowerdeck.frontend.capture.pt2_files import load_program

    function = _load_metric(metric) if metric else None
    # A plugin's operators must be known to torch before a model that uses them is loaded.
    converters = plugins.converters()
    ports = import_program(load_program(models[0]), converters).methods["forward"].inputs
    calls = load_calls(verify_on, ports, keep_short=True)
    return Dataset(calls, _load_labels(labels) if labels else None, metric=function)


def metric_files(metric: str | None) -> list[Path]:
    """Return the Python file that `--metric` names, or nothing if it names a module."""
    source = (metric or "").rpartition(":")[0]
    return [Path(source)] if source.endswith(".py") else []


def _load_labels(paths: Sequence[Path]) -> Any:
    """Return the labels in the files: one array, or one for each file if there are several."""
    from lowerdeck.cli.arrays import read
    from lowerdeck.cli.samples import sample_files

    found = []
    for path in sample_files(paths):
        arrays = dict(read(path))
        names = [*arrays] if len(arrays) == 1 else [x for x in _LABEL_NAMES if x in arrays]
        if not names:
            raise LowerdeckError(
                f"{path} holds the arrays {', '.join(arrays)}. Name the one with the labels "
                "`labels`, or save it alone."
            )
        if arrays[names[0]].dtype.kind == "O":
            raise LowerdeckError(
                f"In {path}: The labels are Python objects. Save them as numbers or as text."
            )
        found.append(arrays[names[0]])
    return found[0] if len(found) == 1 else found


def _load_metric(metric: str) -> Callable[[Any, Any], Any]:
    source, _, name = metric.rpartition(":")
    if not source or not name:
        raise click.UsageError("Write --metric as FILE.py:FUNCTION or MODULE:FUNCTION.")
    try:
        is_file = metric_files(metric)
        function = runpy.run_path(source).get(name) if is_file else pkgutil.resolve_name(metric)
    except Exception as error:
        raise LowerdeckError(
            f"Cannot load the metric {metric} ({type(error).__name__}: {error})."
        ) from error
    if not callable(function):
        raise LowerdeckError(f"{source} has no function `{name}` to use as the metric.")
    loaded: Callable[[Any, Any], Any] = function
    return loaded
