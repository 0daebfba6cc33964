"""The options that switch the speed rewrites on and off, and the passes that apply them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import click

from lowerdeck.backend import Compilation, Option
from lowerdeck.ir import Graph
from lowerdeck.passes import (
    Pass,
    Pipeline,
    Rewrite,
    apply_rewrites,
    into_table,
    merge_parallel_convolutions,
    recurrence_by_unrolling,
    slice_early,
    split_depthwise,
)
from lowerdeck_xnnpack.speed import (
    concats,
    convolutions,
    gate_views,
    groups,
    kv_cache,
    linears,
    norms,
    rms_norm,
    rotary,
    shared_forms,
    stem,
    stripes,
    whole_rows,
)
from lowerdeck_xnnpack.speed.processors import TUNE_FOR


@dataclass(frozen=True)
class _Optimization:
    """A rewrite for speed, with the option of the same name that turns it off."""

    name: str
    help: str
    apply: Callable[[Graph, Compilation], object]
    after: Sequence[str] = ("split",)
    """The passes after which the rewrite is applied."""
    grows_file: bool = False
    applies_to: Callable[[Compilation], bool] = lambda compilation: True

    def is_on(self, compilation: Compilation) -> bool:
        is_wanted = not (self.grows_file and compilation.optimize == "size")
        return (
            is_wanted and compilation.options.get(self.name, True) and self.applies_to(compilation)
        )


def _applying(*rewrites: Rewrite) -> Callable[[Graph, Compilation], object]:
    return lambda graph, _: apply_rewrites(graph, rewrites)


def _assumes_finite(compilation: Compilation) -> bool:
    return bool(compilation.options.get(_ASSUME_FINITE.name, _ASSUME_FINITE.default))


def _apply_convolution_forms(graph: Graph, compilation: Compilation) -> None:
    methods = [each.name for each in _CONVOLUTIONS if compilation.options.get(each.name, True)]
    if compilation.module.widened_from and "transposed" in methods:
        # Only a layer's weights can be stored in 16 bits again.
        methods.remove("transposed")
    allowed = convolutions.Allowed(methods, _assumes_finite(compilation))
    convolutions.choose_forms(graph, compilation, allowed)


def _apply_split_depthwise(graph: Graph, compilation: Compilation) -> None:
    may_grow = compilation.optimize != "size"
    split_depthwise(graph, compilation.choices.choose, may_grow, _assumes_finite(compilation))


def _may_edit_weights(compilation: Compilation) -> bool:
    """Return whether the model is float32 with one method.

    Edited weights could be neither shared between methods, nor stored in 16 bits again.
    """
    module = compilation.module
    return not compilation.scheme and not module.widened_from and len(module.methods) == 1


def _apply_filled_cache(graph: Graph, compilation: Compilation) -> None:
    kv_cache.shorten_reads(graph, compilation.module, _assumes_finite(compilation))


_OPTIMIZATIONS = [
    _Optimization(
        "slice_early",
        "Where only a slice of a result is used, compute only that, back through the layers.",
        lambda graph, _: slice_early(graph),
    ),
    _Optimization(
        "filled_cache",
        "Read a large key-value cache only up to the last key that the mask leaves visible.",
        _apply_filled_cache,
    ),
    _Optimization(
        "rotary",
        "Move the sign and the scale of a rotary embedding into its tables, which layers share.",
        lambda graph, _: rotary.fold_into_tables(graph),
    ),
    _Optimization(
        "fast_rms_norm",
        "Give an RMS norm that is spelled out the one-node inverse root that `nn.RMSNorm` gets.",
        lambda graph, _: rms_norm.mark_spelled_out(graph),
    ),
    _Optimization(
        "split_attention",
        "Run attention one head at a time if that is faster, or saves much memory.",
        shared_forms.choose_attention,
    ),
    _Optimization(
        "fold_stem",
        "In `int8`, fold the stride of a convolution with few input channels into the channels.",
        stem.choose_forms,
        after=("quantize",),
        grows_file=True,
        applies_to=lambda compilation: bool(compilation.scheme and compilation.scheme.activations),
    ),
    _Optimization(
        "fold_lookups",
        "In float, apply the layers after an embedding to its table, if that adds at most 4 MB.",
        _applying(into_table),
        # Norms exist only before `decompose`, and a recurrent layer's product only after it.
        after=("split", "tidy"),
        grows_file=True,
        # Several methods share their weights, which must stay stored once.
        applies_to=lambda compilation: (
            not compilation.scheme and len(compilation.module.methods) == 1
        ),
    ),
    _Optimization(
        "fold_norms",
        "In float, fold a norm's scale, shift and mean into the weights of the layers around it.",
        lambda graph, _: norms.fold_into_layers(graph),
        applies_to=_may_edit_weights,
    ),
    _Optimization(
        "merge_branches",
        "In float, merge convolutions of the same input that are added up, as in RepVGG.",
        lambda graph, each: merge_parallel_convolutions(graph, _assumes_finite(each)),
        applies_to=_may_edit_weights,
    ),
    _Optimization(
        "skip_concats",
        "In float, apply a max pool or a narrowing 1x1 layer to each part of a concatenation.",
        concats.distribute,
        after=("quantize",),
    ),
    _Optimization(
        "stripes",
        "Let timing choose to run layers with large tensors between them a few rows at a time.",
        stripes.choose_stripes,
        after=("quantize",),
        grows_file=True,
    ),
    _Optimization(
        "linear_forms",
        "Let timing choose how float linear layers read their weights, and on which kernel.",
        linears.choose_forms,
        after=("quantize",),
    ),
    _Optimization(
        "convolution_forms",
        "Choose a form for each dense float convolution. If false, every one is direct.",
        _apply_convolution_forms,
        after=("quantize",),
        grows_file=True,
    ),
    _Optimization(
        "merge_groups",
        "Let timing choose to merge the narrow groups of a float convolution into wider ones.",
        lambda graph, each: groups.merge_groups(graph, each, _assumes_finite(each)),
        after=("quantize",),
        grows_file=True,
    ),
    _Optimization(
        "split_depthwise",
        "Split a depthwise convolution with over 25 taps, or several outputs for each channel.",
        _apply_split_depthwise,
        after=("quantize",),
    ),
    _Optimization(
        "whole_rows",
        "Run a float depthwise convolution of few channels with each whole row as one pixel.",
        whole_rows.choose_forms,
        after=("quantize",),
        grows_file=True,
    ),
    _Optimization(
        "share_gates",
        "Compute one sigmoid for all the gates of a small recurrent step.",
        shared_forms.choose_gates,
        after=("quantize",),
    ),
    _Optimization(
        "gate_views",
        "Take the gates of a recurrent step as views between two calls, instead of copying them.",
        gate_views.cut_steps,
        after=("check-support",),
    ),
]

_LOOP_STEPS = Option(
    "loop_steps",
    click.BOOL,
    "Call one small delegate for each step of a recurrent layer, instead of unrolling it. If this "
    "is not given, only `tune_for=host` unrolls a layer.",
)

_CONVOLUTIONS = [
    Option(name, click.BOOL, f"{text}, if that is faster.", default=True)
    for name, text in {
        "winograd": "Run float convolutions with 3 taps at stride 1 by Winograd's method",
        "patches": "Run a float convolution as a matrix product of copied patches",
        "shifts": "Run a float convolution as a matrix product and sums of its shifted results",
        "blocks": "Run a float convolution with many weights one block of channels at a time",
        "tail": "Run the last few output channels of a float convolution as another layer",
        "transposed": "Run a float convolution with many weights as its filters times its patches",
        "indirect": "Run a pointwise float convolution on the runtime's kernel for windows",
        "full_tile": "Round a float convolution's output channels up to a multiple of 16",
        "pairs": "Run a float convolution with few output channels on two pixels at a time",
    }.items()
]

_ASSUME_FINITE = Option(
    "assume_finite",
    click.BOOL,
    "Apply `winograd`, `pairs`, `split_depthwise`, `merge_branches`, `merge_groups` and "
    "`filled_cache` in full, even where an infinity or NaN would then reach other results than in "
    "PyTorch.",
    default=False,
)

OPTIONS = [
    *(Option(each.name, click.BOOL, each.help, True) for each in _OPTIMIZATIONS),
    *_CONVOLUTIONS,
    _LOOP_STEPS,
    TUNE_FOR,
    _ASSUME_FINITE,
]


def add_passes(pipeline: Pipeline[Compilation]) -> None:
    for earlier, name in (
        ("split", "speed-up"),
        ("tidy", "fold-lookups"),
        ("quantize", "speed-up-late"),
        ("check-support", "cut-steps"),
    ):
        pipeline.insert_after(earlier, Pass(name, _optimizations_after(earlier)))
    pipeline.insert_before("decompose", Pass("unroll", _unroll_on_request))


def _optimizations_after(earlier: str) -> Callable[[Compilation], None]:
    def run(compilation: Compilation) -> None:
        for optimization in _OPTIMIZATIONS:
            if earlier in optimization.after and optimization.is_on(compilation):
                for graph in compilation.module.graphs:
                    optimization.apply(graph, compilation)

    return run


def _unroll_on_request(compilation: Compilation) -> None:
    loops = compilation.options.get(_LOOP_STEPS.name)
    for graph in compilation.module.graphs:
        if loops is False:
            apply_rewrites(graph, [recurrence_by_unrolling])
        elif loops is None and compilation.optimize != "size":
            shared_forms.choose_recurrence(graph, compilation)
