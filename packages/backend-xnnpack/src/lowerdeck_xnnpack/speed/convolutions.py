"""Gives each dense float convolution one of its forms.

A form is a tiling for Winograd's method or none, and a method for the convolutions that remain.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Value, dims, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite
from lowerdeck_xnnpack.speed import (
    blocks,
    direct,
    patches,
    shifts,
    tail,
    transposed,
    wide_kernel,
    winograd,
)
from lowerdeck_xnnpack.speed.cost import Processor
from lowerdeck_xnnpack.speed.processors import processor_of

_WORTHWHILE = 0.9
"""The estimates are rough, so a form of many nodes has to beat the direct one by this factor."""

Sizes = Sequence[int]


@dataclass(frozen=True)
class _Method:
    """A way to compute a convolution. Its name is also that of the option that allows it."""

    name: str
    suits: Callable[[Sizes, Sizes, Sizes], bool]
    """Given the shapes of the result and the filters, and the stride, says whether to offer it."""
    time_of: Callable[[Sizes, Sizes, Sizes, Processor], float]
    build: Callable[[Builder, Value, torch.Tensor, Value, Sizes, direct.Padding], Value]


_DIRECT = _Method("direct", lambda *_: True, direct.time_of, direct.convolve)
_METHODS = [
    _Method("patches", patches.can_copy, patches.time_of, patches.multiply_patches),
    _Method("shifts", shifts.can_shift, shifts.time_of, shifts.add_shifted_products),
    _Method("blocks", blocks.can_split, blocks.time_of, blocks.convolve_by_blocks),
    _Method("tail", tail.has_tail, tail.time_of, tail.convolve_with_tail),
    _Method(
        "transposed", transposed.can_transpose, transposed.time_of, transposed.multiply_transposed
    ),
    _Method(
        "indirect",
        wide_kernel.can_run_indirectly,
        wide_kernel.left_to_timing,
        wide_kernel.convolve_indirectly,
    ),
    _Method(
        "full_tile",
        wide_kernel.can_fill_tile,
        wide_kernel.time_with_full_tile,
        wide_kernel.convolve_with_full_tile,
    ),
    _Method("pairs", wide_kernel.can_pair, wide_kernel.left_to_timing, wide_kernel.convolve_pairs),
]


@dataclass(frozen=True)
class Allowed:
    """What the user's options allow."""

    methods: Collection[str]
    """The names of the methods, and `winograd`."""
    spreading_infinity: bool


@dataclass(frozen=True)
class _Form:
    tiles: winograd.Tiles
    method: _Method

    @property
    def name(self) -> str:
        if not (sizes := dict(self.tiles)):
            return self.method.name
        tiling = f"winograd-{sizes.get(1, 1)}x{sizes.get(2, 1)}"
        return tiling if self.method is _DIRECT else f"{tiling}-{self.method.name}"


def choose_forms(graph: Graph, compilation: Compilation, allowed: Allowed) -> None:
    """Choose a form for each dense float convolution of a graph, and rewrite it to that form."""
    processor, shared = processor_of(compilation), _filters_of_other_graphs(graph, compilation)
    chosen: dict[Node, tuple[Node, _Form]] = {}
    for conv in graph:
        if conv.op is not ops.conv or not patches.is_plain_float(conv):
            continue
        user = conv.output.only_user
        # A clamp is rewritten with its convolution, so that it fuses into the last nodes.
        nodes = [conv, user] if user and user.op is ops.clamp else [conv]
        forms = {form.name: form for form in _forms(conv, allowed, shared)}
        costs = {name: _time(conv, form, processor) for name, form in forms.items()}
        form = forms[compilation.choices.choose("convolution", nodes, costs)]
        if form != _Form((), _DIRECT):
            chosen[nodes[-1]] = conv, form

    @rewrite(ops.conv, ops.clamp)
    def conv_in_chosen_form(b: Builder, node: Node) -> Replacement:
        return _build(b, node, *chosen[node]) if node in chosen else None

    if chosen:
        apply_rewrites(graph, [conv_in_chosen_form])


def _filters_of_other_graphs(graph: Graph, compilation: Compilation) -> list[torch.Tensor]:
    others = (node for each in compilation.module.graphs if each is not graph for node in each)
    convs = (node for node in others if node.op is ops.conv)
    return [data for conv in convs if (data := conv.inputs[1].data) is not None]


def _forms(conv: Node, allowed: Allowed, shared: Sequence[torch.Tensor]) -> Iterator[_Form]:
    filters, names = conv.inputs[1].data, set(allowed.methods)
    assert filters is not None
    if any(map(filters.equal, shared)):
        # Only patches keep the filters' bytes, which the file then holds once for all graphs.
        names &= {"patches"}
    tilings = winograd.tilings(conv) if "winograd" in names else []
    mixes_pixels = tilings or wide_kernel.can_pair(*_shapes(conv, at_most=True), conv.attrs.stride)
    if mixes_pixels and not (allowed.spreading_infinity or winograd.spreads_no_infinity(conv)):
        tilings, names = [], names - {"pairs"}
    methods = [_DIRECT, *(method for method in _METHODS if method.name in names)]
    for tiles in [(), *tilings]:
        sizes = *winograd.inner_shapes(*_shapes(conv, at_most=True), tiles), conv.attrs.stride
        yield from (_Form(tiles, method) for method in methods if method.suits(*sizes))


def _shapes(conv: Node, at_most: bool = False) -> tuple[Sequence[int], Sequence[int]]:
    """Return the shapes of the result and the filters, for the least batch or else the largest."""
    batch, *image = conv.output.type.max_shape
    least = max(dims.lower(conv.output.shape[0]), 1)
    return (batch if at_most else least, *image), conv.inputs[1].type.max_shape


def _time(conv: Node, form: _Form, processor: Processor) -> float:
    processor = processor.for_layer(conv.inputs[1].type.max_elements)

    def inner_time(shape: Sequence[int], filters: Sequence[int]) -> float:
        return form.method.time_of(shape, filters, conv.attrs.stride, processor)

    time = winograd.time_of(*_shapes(conv), form.tiles, inner_time, processor)
    # Patches leave the products as they are, and gain much where the convolution kernel is slow.
    return time if form.name in ("direct", "patches") else time / _WORTHWHILE


def _build(b: Builder, last: Node, conv: Node, form: _Form) -> Value:
    """Build a convolution in a form, followed by the clamp `last` unless that is `conv` itself."""
    x, weight, bias = conv.inputs
    assert weight.data is not None
    b.inherit(conv)

    def convolve(x: Value, filters: torch.Tensor, bias: Value, padding: direct.Padding) -> Value:
        return form.method.build(b, x, filters, bias, conv.attrs.stride, padding)

    def finish(y: Value) -> Value:
        if last is conv:
            return y
        if moved := y.made_by(ops.concat, ops.slice, ops.reshape):
            # A node that moves data cannot fuse the clamp, but the layers before it can.
            return b.like(moved, *(b.like(last, part) for part in moved.inputs))
        return b.like(last, y)

    padding = conv.attrs.padding
    return winograd.convolve(b, x, weight.data, bias, padding, form.tiles, convolve, finish)
