"""The processes that measurements run in."""

import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import ParamSpec, TypeVar

import psutil
import torch
from tqdm import tqdm

_Arguments = ParamSpec("_Arguments")
_Job = TypeVar("_Job")
_Result = TypeVar("_Result")

_MAX_WORKERS = 4
"""A peer's compile can take several gigabytes, so more workers could exhaust the memory."""


def prepare_process() -> None:
    """Silence the libraries' notices and telemetry, and keep torch on one thread."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def in_fresh_process(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call a function in a new process, which has no earlier measurement's heap or thread pool."""
    with _pool(1) as pool:
        return pool.submit(function, *args, **kwargs).result()


def in_parallel(
    function: Callable[[_Job], _Result], jobs: Sequence[_Job], label: str
) -> dict[_Job, _Result]:
    """Call a function on each job, in one process per core. Never use this to measure wall time.

    List the jobs from small to large. The last one starts first, so that the cores finish together.
    """
    with _pool(min(psutil.cpu_count(logical=False) or 1, _MAX_WORKERS)) as pool:
        results = list(tqdm(pool.map(function, jobs[::-1]), label, len(jobs), disable=None))
    return dict(zip(jobs, results[::-1], strict=True))


def _pool(workers: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _prepare_child)


def _prepare_child() -> None:
    prepare_process()
    # Checking the IR after each pass would count as compile time.
    os.environ.pop("LOWERDECK_CHECK", None)
    # Native runtimes print to standard output, which is reserved for the tables.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
