"""Merges convolutions that read the same input and are added up, into one convolution.

RepVGG, MobileOne and FastViT are trained with such branches: filters of several sizes, and a batch
norm of the input itself. Convolution is linear, so the sum of their filters gives the same result.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes.exactness import is_rounded
from lowerdeck.passes.rewriting import Replacement, apply_rewrites, rewrite
from lowerdeck.passes.special_values import may_receive_infinity
from lowerdeck.passes.sums.limits import has_whole_weights, is_plain_float32


@dataclass(frozen=True)
class _Term:
    """A value that is added or subtracted. With its sign, it is `source * scale + shift`."""

    value: Value
    sign: int
    source: Value
    scale: torch.Tensor
    """One factor for each channel, or one for all. The shift has the same form."""
    shift: torch.Tensor


@dataclass(frozen=True)
class _Branch:
    """What a term adds to the filters and to the bias of a convolution."""

    filters: torch.Tensor
    bias: torch.Tensor


def merge_parallel_convolutions(graph: Graph, assumes_finite: bool = False) -> None:
    """Merge the terms of each float32 sum into the convolution whose window holds them.

    Branches that read an infinity may cancel to NaN, where the merged convolution gives infinity.
    Unless `assumes_finite`, they therefore stay apart in a model's first layers.
    """

    @rewrite(ops.add, ops.sub)
    def branches_as_one(b: Builder, node: Node) -> Replacement:
        if not is_plain_float32(node):
            return None
        terms = list(_terms(node))
        convs = [conv for term in terms if (conv := _editable_convolution(term.source))]
        for conv in sorted(convs, key=lambda conv: -conv.inputs[1].type.max_elements):
            branches = [_as_branch(term, conv) for term in terms]
            merged = [branch for branch in branches if branch]
            if len(merged) < 2 or has_whole_weights(conv) or is_rounded(node.output):
                continue
            if assumes_finite or not may_receive_infinity(conv.inputs[0]):
                total = _merge(b, conv, merged)
                for term, branch in zip(terms, branches, strict=True):
                    if not branch:
                        total = (b.add if term.sign > 0 else b.sub)(total, term.value)
                return total
        return None

    if any(node.op is ops.conv for node in graph):
        apply_rewrites(graph, [branches_as_one])


def _is_partial_sum(node: Node) -> bool:
    """Return whether a node adds or subtracts two computed values, for a single reader."""
    is_sum = node.op in (ops.add, ops.sub) and not any(x.is_constant for x in node.inputs)
    return is_sum and node.output.only_user is not None


def _signed_operands(total: Node) -> Iterator[tuple[Value, int]]:
    return zip(total.inputs, (1, 1 if total.op is ops.add else -1), strict=True)


def _terms(total: Node) -> Iterator[_Term]:
    """Yield the terms of a sum, with the two of a partial sum in its place."""
    for operand, sign in _signed_operands(total):
        if operand.producer and _is_partial_sum(operand.producer):
            yield from (_term(x, sign * inner) for x, inner in _signed_operands(operand.producer))
        else:
            yield _term(operand, sign)


def _term(value: Value, sign: int) -> _Term:
    """Trace a value back through the scales and shifts of its channels that nothing else reads."""
    source, scale, shift = value, torch.tensor([float(sign)]), torch.zeros(1)
    while source.only_user and (step := source.made_by(ops.add, ops.sub, ops.mul)):
        x, constant = step.inputs[0], step.inputs[1].data
        if constant is None or x.shape != source.shape or any(n != 1 for n in constant.shape[:-1]):
            break
        if not constant.isfinite().all():
            break
        source, scaled = x, scale * constant.flatten()
        if step.op is ops.mul:
            scale = scaled
        else:
            shift = step.op.reference(shift, scaled)
    return _Term(value, sign, source, scale, shift)


def _editable_convolution(value: Value) -> Node | None:
    """Return the convolution that makes a value, if nothing else reads that or its filters."""
    conv = value.made_by(ops.conv)
    if not conv or not value.only_user or not is_plain_float32(conv):
        return None
    _, weight, bias = conv.inputs
    return conv if weight.is_constant and weight.only_user is conv and bias.is_constant else None


def _as_branch(term: _Term, conv: Node) -> _Branch | None:
    """Express a term in the shape of a convolution's parameters, or return None if it has none."""
    if term.source.shape != conv.output.shape:
        return None
    other = _editable_convolution(term.source)
    if other and other.inputs[0] is conv.inputs[0]:
        branch = _convolution_as_branch(other, conv)
    else:
        branch = _identity_as_branch(conv) if term.source is conv.inputs[0] else None
    if not branch:
        return None
    scale_of_filters = term.scale.view(-1, *[1] * (branch.filters.ndim - 1))
    return _Branch(branch.filters * scale_of_filters, branch.bias * term.scale + term.shift)


def _convolution_as_branch(other: Node, conv: Node) -> _Branch | None:
    filters, bias = (x.data for x in other.inputs[1:])
    assert filters is not None
    assert bias is not None
    if (other.attrs.stride, other.attrs.groups) != (conv.attrs.stride, conv.attrs.groups):
        return None
    return _in_window_of(conv, _Branch(filters, bias), _offsets(other))


def _identity_as_branch(conv: Node) -> _Branch | None:
    if set(conv.attrs.stride) != {1}:
        return None
    outputs, *window, group_size = conv.inputs[1].type.max_shape
    identity = torch.eye(group_size).repeat(conv.attrs.groups, 1)
    pointwise = _Branch(identity.view(outputs, *[1] * len(window), -1), torch.zeros(outputs))
    return _in_window_of(conv, pointwise, [range(1)] * len(window))


def _offsets(conv: Node) -> list[range]:
    """Return, for each spatial axis, the positions in the input that the first result reads."""
    window = conv.inputs[1].type.max_shape[1:-1]
    axes = zip(window, conv.attrs.padding, conv.attrs.dilation, strict=True)
    return [range(-before, taps * gap - before, gap) for taps, (before, _), gap in axes]


def _in_window_of(conv: Node, branch: _Branch, offsets: Sequence[range]) -> _Branch | None:
    """Place filters that read these offsets in a convolution's window, or return None."""
    taps = []
    for wanted, available in zip(offsets, _offsets(conv), strict=True):
        if not set(wanted) <= set(available):
            return None
        taps.append(torch.tensor([available.index(offset) for offset in wanted]))
    widened = torch.zeros(conv.inputs[1].type.max_shape)
    every_filter = torch.arange(len(widened))
    widened[torch.meshgrid(every_filter, *taps, indexing="ij")] = branch.filters
    return _Branch(widened, branch.bias)


def _merge(b: Builder, conv: Node, branches: Sequence[_Branch]) -> Value:
    x, weight, bias = conv.inputs
    b.inherit(conv)
    filters = torch.stack([branch.filters for branch in branches]).sum(0)
    biases = torch.stack([branch.bias for branch in branches]).sum(0)
    return b.like(conv, x, Value.constant(filters, weight.name), Value.constant(biases, bias.name))
