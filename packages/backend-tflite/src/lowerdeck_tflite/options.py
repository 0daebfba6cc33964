"""The targets' options, and the pass that applies the rewrites which they switch on."""

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck.passes import (
    apply_rewrites,
    into_table,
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

_FOLD_LOOKUPS = Option(
    "fold_lookups",
    click.BOOL,
    "In float, apply the layers after an embedding to its table, if that adds at most 4 MB.",
    default=True,
)

MICRO_OPTIONS = [_SLICE_EARLY, _SPLIT_ATTENTION, _LOOP_STEPS]
LITERT_OPTIONS = [*MICRO_OPTIONS, _FOLD_LOOKUPS]


def apply_options(compilation: Compilation) -> None:
    """Apply the rewrites that the options ask for, before operators are decomposed."""
    options = compilation.options
    rewrites = [split_attention_heads(_MOST_SCORES)] if options[_SPLIT_ATTENTION.name] else []
    rewrites += [] if options[_LOOP_STEPS.name] else [recurrence_by_unrolling]
    for graph in compilation.module.graphs:
        if options[_SLICE_EARLY.name]:
            slice_early(graph)
        apply_rewrites(graph, rewrites)
    fold_lookups(compilation)


def fold_lookups(compilation: Compilation) -> None:
    """Apply the layers that follow an embedding to its table, if the option asks for that."""
    may_grow = compilation.optimize == "speed" and not compilation.scheme
    # Several methods share their weights, which must stay stored once.
    is_alone = len(compilation.module.methods) == 1
    if compilation.options.get(_FOLD_LOOKUPS.name) and may_grow and is_alone:
        for graph in compilation.module.graphs:
            apply_rewrites(graph, [into_table])
