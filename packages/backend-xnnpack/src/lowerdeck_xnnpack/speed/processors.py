"""The option `tune_for`, and the cost figures behind each of its values."""

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck_xnnpack.speed import arm, cost

HOST = "host"
"""The value that times the forms. The search starts from those of `any`."""

_PROCESSORS = {"any": cost.ANY, "avx2": cost.AVX2, "arm": arm.ARM, HOST: cost.ANY}

TUNE_FOR = Option(
    "tune_for",
    click.Choice(list(_PROCESSORS)),
    "The processor that the forms of layers are chosen for: `any`, `avx2` for x86 without AVX-512, "
    "`arm` for phones, or `host` to time them on this machine. The file runs on all of them.",
    default="any",
)


def processor_of(compilation: Compilation) -> cost.Processor:
    """Return the figures with which the rewrites of a compilation estimate their forms."""
    return _PROCESSORS[compilation.options.get(TUNE_FOR.name, TUNE_FOR.default)]
