"""The options of the Ethos-U targets."""

from pathlib import Path

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck.c_folder import name_option
from lowerdeck_ethosu.npus import NPUS
from lowerdeck_ethosu.system import System

OPTIONS = [
    Option(
        "format",
        click.Choice(["pte", "tflite", "c"]),
        "What to write: a `.pte` for ExecuTorch, a `.tflite` for TensorFlow Lite Micro, or a "
        "folder of C that needs no runtime.",
        default="pte",
    ),
    # The names of the portable kernels begin with `ld_`, and those of Arm's driver with `ethosu_`.
    name_option(reserved=r"(ld|ethosu)(_.*)?"),
    Option(
        "system_config",
        click.STRING,
        "The `System_Config` section of vela.ini, which describes the clock and the memories. "
        "The default depends on the NPU.",
    ),
    Option(
        "memory_mode",
        click.STRING,
        "The `Memory_Mode` section of vela.ini, which assigns constants, activations and the "
        "cache to memories. The default depends on the NPU.",
    ),
    Option(
        "vela_ini",
        click.Path(exists=True, dir_okay=False, path_type=Path),
        "Your own vela.ini. Its sections add to Arm's, and can inherit from them.",
    ),
    Option(
        "sram_budget",
        click.IntRange(min=0),
        "The most bytes of SRAM for all that the model keeps there, which the report gives as "
        "`sram`. The fastest schedule that fits is chosen.",
    ),
    Option(
        "vela_time_limit",
        click.FloatRange(min=0.001),
        "The most seconds of processor time for one run of Vela. The default is 60, and 20 more "
        "for each megabyte of the quantized graph.",
    ),
]


def system_of(compilation: Compilation) -> System:
    """Return the system that the compilation's target and options describe."""
    options = compilation.options
    return System.of(
        NPUS[compilation.target.name],
        options["system_config"],
        options["memory_mode"],
        options["vela_ini"],
    )
