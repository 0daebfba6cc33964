"""The option `tune_for`, and the cost figures behind each of its values."""

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck_xnnpack.speed import cost

_PROCESSORS = {"any": cost.ANY, "avx2": cost.AVX2}

TUNE_FOR = Option(
    "tune_for",
    click.Choice(list(_PROCESSORS)),
    "The processor that rewrites are chosen for: `any`, or `avx2` for x86 without AVX-512. "
    "The file runs on all of them.",
    default="any",
)


def processor_of(compilation: Compilation) -> cost.Processor:
    """Return the figures with which the rewrites of a compilation estimate their forms."""
    return _PROCESSORS[compilation.options.get(TUNE_FOR.name, TUNE_FOR.default)]
