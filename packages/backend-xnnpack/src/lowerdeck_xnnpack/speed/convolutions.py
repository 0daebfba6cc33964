"""Gives each dense float convolution one of its forms: direct, patches, or Winograd's method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Value, dims, ops
from lowerdeck.passes import Replacement, apply_rewrites, rewrite
from lowerdeck_xnnpack.speed import patches, winograd
from lowerdeck_xnnpack.speed.cost import Processor
from lowerdeck_xnnpack.speed.processors import processor_of


@dataclass(frozen=True)
class Allowed:
    """The kinds of form that the user's options allow."""

    winograd: bool
    patches: bool
    spreading_infinity: bool


@dataclass(frozen=True)
class _Form:
    tiles: winograd.Tiles
    by_patches: bool
    """Whether the convolution, or each one that Winograd's method leaves, multiplies patches."""

    @property
    def name(self) -> str:
        sizes = dict(self.tiles)
        method = [f"winograd-{sizes.get(1, 1)}x{sizes.get(2, 1)}"] if sizes else []
        return "-".join(method + ["patches"] * self.by_patches) or "direct"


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
        if form.tiles or form.by_patches:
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
    tilings = winograd.tilings(conv) if allowed.winograd else []
    if tilings and not _may_transform(conv, allowed, shared):
        tilings = []
    for tiles in [(), *tilings]:
        yield _Form(tiles, by_patches=False)
        shapes = winograd.inner_shapes(*_shapes(conv, at_most=True), tiles)
        if allowed.patches and patches.can_copy(*shapes, conv.attrs.stride):
            yield _Form(tiles, by_patches=True)


def _may_transform(conv: Node, allowed: Allowed, shared: Sequence[torch.Tensor]) -> bool:
    """Filters that another graph reads stay as they are, so that the file holds them once."""
    filters = conv.inputs[1].data
    assert filters is not None
    is_safe = allowed.spreading_infinity or winograd.spreads_no_infinity(conv)
    return is_safe and not any(map(filters.equal, shared))


def _shapes(conv: Node, at_most: bool = False) -> tuple[Sequence[int], Sequence[int]]:
    """Return the shapes of the result and the filters, for the least batch or else the largest."""
    batch, *image = conv.output.type.max_shape
    least = max(dims.lower(conv.output.shape[0]), 1)
    return (batch if at_most else least, *image), conv.inputs[1].type.max_shape


def _time(conv: Node, form: _Form, processor: Processor) -> float:
    def inner_time(shape: Sequence[int], filters: Sequence[int]) -> float:
        return patches.time_of(shape, filters, conv.attrs.stride, form.by_patches, processor)

    return winograd.time_of(*_shapes(conv), form.tiles, inner_time, processor)


def _build(b: Builder, last: Node, conv: Node, form: _Form) -> Value:
    """Build a convolution in a form, followed by the clamp `last` unless that is `conv` itself."""
    x, weight, bias = conv.inputs
    assert weight.data is not None
    b.inherit(conv)

    def convolve(x: Value, filters: torch.Tensor, bias: Value, padding: patches.Padding) -> Value:
        stride = conv.attrs.stride
        if form.by_patches:
            return patches.multiply_patches(b, x, filters, bias, stride, padding)
        return b.like(conv, x, b.constant(filters), bias, padding=padding)

    def finish(y: Value) -> Value:
        return y if last is conv else b.like(last, y)

    padding = conv.attrs.padding
    return winograd.convolve(b, x, weight.data, bias, padding, form.tiles, convolve, finish)
