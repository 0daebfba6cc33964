"""Makes up inputs for those of which the user gave only zeros, or another constant."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowerdeck.ir import Graph, Precision, Trait, Value, ops
from lowerdeck.ir.nesting import inner_inputs
from lowerdeck.quantize.quality.replay import Call, replay
from lowerdeck.quantize.self_check.examples import is_constant

_MOST_GROWTH = 4
"""Returned state settles. A result that grows more than this when it is fed back is no state."""


def stand_in(graph: Graph, example: Call) -> Call:
    """Return an example with random tokens and noise in place of its constant inputs.

    A dynamic scheme has no ranges that depend on data, so any varied input shows its rounding.
    Constants other than zero are kept if another input varies, since they may be masks or gains.
    """
    generator = torch.Generator().manual_seed(0)

    def varied(value: Value, x: Tensor, even_nonzero: bool) -> Tensor:
        if not is_constant([x]):
            return x
        if x.is_floating_point():
            is_kept = x.any() and not even_nonzero
            return x if is_kept else x + torch.randn(x.shape, generator=generator)
        # A single index may be a position, which must fit the state.
        rows = _table_rows(value) if x.numel() > 1 else None
        return torch.randint(rows, x.shape, generator=generator).to(x.dtype) if rows else x

    is_float_data = any(x.is_floating_point() and not is_constant([x]) for x in example)
    if is_float_data:
        return example
    call = [varied(value, x, False) for value, x in zip(graph.inputs, example, strict=True)]
    if not all(is_constant([x]) for x in call):
        return call
    return [varied(value, x, True) for value, x in zip(graph.inputs, example, strict=True)]


def _table_rows(indices: Value) -> int | None:
    """Return the size of the smallest embedding table that an input is looked up in, if any."""
    sizes = [_table_rows(inner) or 0 for inner in inner_inputs(indices)]
    for node in indices.users:
        if node.op is ops.take and Precision.EMBEDDING in node.precision:
            sizes.append(node.inputs[0].type.max_shape[node.attrs.axis])
        elif node.op is ops.cast or Trait.MOVEMENT in node.op.traits:
            sizes.append(_table_rows(node.output) or 0)
    return min(filter(None, sizes), default=None)


def returned_state(graph: Graph, calls: Sequence[Call]) -> dict[int, int]:
    """Find the inputs that are zeros in every call, and that the model returns a new value for.

    That is how a recurrent model hands its state to the caller. Return the position of the output
    for the position of each such input. Inputs and outputs of one type are paired from the last.
    """
    pairs: dict[int, int] = {}
    for index, x in reversed(list(enumerate(graph.inputs))):
        if x.dtype.is_floating_point and x.users and not any(call[index].any() for call in calls):
            alike = [i for i, y in enumerate(graph.outputs) if y.type == x.type]
            if unpaired := [i for i in alike if i not in pairs.values()]:
                pairs[index] = unpaired[-1]
    return pairs


def with_state_fed_back(graph: Graph, calls: Sequence[Call], pairs: dict[int, int]) -> list[Call]:
    """Return the calls after the first, each with the state that the one before it returned.

    Return none if the model fails on them, or if what it returns does not settle.
    """
    fed, peaks = [calls[0]], []
    for call in [*calls[1:], calls[0]]:
        if not (outputs := replay({"": graph}, {"": fed[-1:]}).outputs):
            return []
        returned = {index: outputs["", position][0] for index, position in pairs.items()}
        fed.append([returned.get(index, x) for index, x in enumerate(call)])
        peaks.append(max(float(x.abs().max()) if x.numel() else 0.0 for x in returned.values()))
    settles = 0 < max(peaks) <= _MOST_GROWTH * max(peaks[:2])
    return fed[1:] if settles else []
