"""The targets' options, and the pass that applies the rewrites which they switch on."""

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck.passes import (
    apply_rewrites,
    recurrence_by_unrolling,
    slice_early,
    split_attention_heads,
)

_MOST_SCORES = 1 << 20

_SLICE_EARLY = Option(
    "slice_early",
    click.BOOL,
    "Where only a slice of a result is used, compute only that, back through the layers.",
    default=True,
)
_SPLIT_ATTENTION = Option(
    "split_attention",
    click.BOOL,
    "Run attention one head at a time where all heads' scores would take over 4 MB.",
    default=True,
)
_LOOP_STEPS = Option(
    "loop_steps",
    click.BOOL,
    "Run a recurrent layer as a WHILE loop. Unroll it for an accelerator that takes no loops.",
    default=True,
)

OPTIONS = [_SLICE_EARLY, _SPLIT_ATTENTION, _LOOP_STEPS]


def apply_options(compilation: Compilation) -> None:
    """Apply the rewrites that the options ask for."""
    options = compilation.options
    rewrites = [split_attention_heads(_MOST_SCORES)] if options[_SPLIT_ATTENTION.name] else []
    rewrites += [] if options[_LOOP_STEPS.name] else [recurrence_by_unrolling]
    for graph in compilation.module.graphs:
        if options[_SLICE_EARLY.name]:
            slice_early(graph)
        apply_rewrites(graph, rewrites)
