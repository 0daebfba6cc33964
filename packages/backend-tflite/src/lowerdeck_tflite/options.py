"""The targets' options, and the pass that applies the rewrites which they switch on."""

from dataclasses import replace

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck.ir import Builder, Node, ops
from lowerdeck.passes import (
    Replacement,
    apply_rewrites,
    into_table,
    merge_parallel_convolutions,
    recurrence_by_unrolling,
    rewrite,
    slice_early,
    split_attention_heads,
    split_depthwise,
)

_MOST_SCORES = 1 << 20
_MOST_UNROLLED_STEPS = 100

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
_MICRO_LOOP_STEPS = replace(
    _LOOP_STEPS,
    help="Run a recurrent layer as a WHILE loop, which takes less memory, but which Vela rejects. "
    f"By default only a layer of more than {_MOST_UNROLLED_STEPS} steps does.",
    default=None,
)

_FOLD_LOOKUPS = Option(
    "fold_lookups",
    click.BOOL,
    "In float, apply the layers after an embedding to its table, if that adds at most 4 MB.",
    default=True,
)
_MERGE_BRANCHES = Option(
    "merge_branches",
    click.BOOL,
    "In float, merge convolutions of the same input that are added up, as in RepVGG.",
    default=True,
)
_SPLIT_DEPTHWISE = Option(
    "split_depthwise",
    click.BOOL,
    "Split a depthwise convolution with over 25 taps, or several outputs for each channel, which "
    "is far faster on the CPU. Turn this off for a GPU's or an NPU's delegate.",
    default=True,
)

_SHARED_OPTIONS = [_SLICE_EARLY, _SPLIT_ATTENTION, _MERGE_BRANCHES]
MICRO_OPTIONS = [*_SHARED_OPTIONS, _MICRO_LOOP_STEPS]
LITERT_OPTIONS = [*_SHARED_OPTIONS, _LOOP_STEPS, _FOLD_LOOKUPS, _SPLIT_DEPTHWISE]


@rewrite(ops.lstm, ops.gru, ops.rnn)
def _unroll_short_layers(b: Builder, node: Node) -> Replacement:
    """Unroll a recurrent layer that has few steps."""
    is_short = node.inputs[0].type.max_shape[0] <= _MOST_UNROLLED_STEPS
    return recurrence_by_unrolling.function(b, node) if is_short else None


_UNROLLING = {True: [], False: [recurrence_by_unrolling], None: [_unroll_short_layers]}


def apply_options(compilation: Compilation) -> None:
    """Apply the rewrites that the options ask for, before operators are decomposed."""
    options = compilation.options
    rewrites = [split_attention_heads(_MOST_SCORES)] if options[_SPLIT_ATTENTION.name] else []
    rewrites += _UNROLLING[options[_LOOP_STEPS.name]]
    for graph in compilation.module.graphs:
        if options[_SLICE_EARLY.name]:
            slice_early(graph)
        if options[_MERGE_BRANCHES.name] and _may_edit_weights(compilation):
            merge_parallel_convolutions(graph)
        apply_rewrites(graph, rewrites)
    fold_lookups(compilation)


def _may_edit_weights(compilation: Compilation) -> bool:
    """Return whether the model is float with one method. Shared weights must stay stored once."""
    return not compilation.scheme and len(compilation.module.methods) == 1


def fold_lookups(compilation: Compilation) -> None:
    """Apply the layers that follow an embedding to its table, if the option asks for that."""
    may_grow = compilation.optimize == "speed"
    if compilation.options.get(_FOLD_LOOKUPS.name) and may_grow and _may_edit_weights(compilation):
        for graph in compilation.module.graphs:
            apply_rewrites(graph, [into_table])


def split_large_depthwise(compilation: Compilation) -> None:
    """Split the depthwise convolutions that the CPU has no kernel for, if the option asks."""
    if compilation.options.get(_SPLIT_DEPTHWISE.name):
        for graph in compilation.module.graphs:
            split_depthwise(graph, compilation.choices.choose, compilation.optimize == "speed")
