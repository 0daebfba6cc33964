"""The processes that measurements run in."""

import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import ParamSpec, TypeVar

import torch

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def prepare_process() -> None:
    """Keep the libraries' notices out of the tables, and torch's threads off the other cores."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)


def _prepare_child() -> None:
    prepare_process()
    # Native runtimes print to standard output, which is for the tables.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())


def in_fresh_process(
    function: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    """Call a function where no earlier measurement has left a heap or a thread pool."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_prepare_child) as pool:
        return pool.submit(function, *args, **kwargs).result()
