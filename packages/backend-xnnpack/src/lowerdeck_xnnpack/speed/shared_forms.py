"""Offers core's rewrites of attention and of recurrent layers as forms to choose between."""

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, ops
from lowerdeck.passes import (
    Replacement,
    apply_rewrites,
    recurrence_by_unrolling,
    rewrite,
    share_sigmoids,
    split_attention_heads,
)

_CACHED_SCORES = 1 << 20
"""Attention with more scores than this, which is 4 MB, is split by default."""
_FEWEST_SCORES, _MOST_SCORES = 1 << 15, 1 << 22
"""Outside these bounds there is no choice: splitting gains nothing, or saves too much memory."""
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_BYTES = 128, 4 << 20
"""Each unrolled step packs its own copy of the weights, and adds to the time of loading."""


def _preferring(form: str, *forms: str) -> dict[str, float]:
    """Return costs that make one form the default, where a rule decides and not an estimate."""
    return {each: float(each != form) for each in forms}


def choose_attention(graph: Graph, compilation: Compilation) -> None:
    """Run each attention either whole or one head at a time."""

    def is_wanted(node: Node, scores: int) -> bool:
        default = "by-head" if scores > _CACHED_SCORES else "whole"
        costs = _preferring(default, "whole", "by-head")
        return (
            scores > _MOST_SCORES
            or compilation.choices.choose("attention", [node], costs) != "whole"
        )

    apply_rewrites(graph, [split_attention_heads(_FEWEST_SCORES, is_wanted)])


def choose_gates(graph: Graph, compilation: Compilation) -> None:
    """Give the gates of a graph's recurrent steps either one sigmoid each, or a shared one."""
    if gate := next(filter(_is_gate, graph), None):
        costs = _preferring("shared", "separate", "shared")
        if compilation.choices.choose("gates", [gate], costs) == "shared":
            share_sigmoids(graph)


def _is_gate(node: Node) -> bool:
    """Return whether a node is the sigmoid of a slice, or of a sum of slices."""
    if node.op is not ops.sigmoid:
        return False
    total = node.inputs[0].made_by(ops.add)
    return all(x.made_by(ops.slice) for x in (total or node).inputs)


def choose_recurrence(graph: Graph, compilation: Compilation) -> None:
    """Unroll each short recurrent layer, or leave it to become a loop."""

    @rewrite(ops.lstm, ops.gru, ops.rnn)
    def unroll_if_chosen(b: Builder, node: Node) -> Replacement:
        steps = node.inputs[0].shape[0]
        if not isinstance(steps, int) or not 1 < steps <= _MOST_UNROLLED_STEPS:
            return None
        if (
            steps * sum(x.type.max_bytes for x in node.inputs if x.is_constant)
            > _MOST_UNROLLED_BYTES
        ):
            return None
        form = compilation.choices.choose(
            "recurrence", [node], _preferring("loop", "loop", "unrolled")
        )
        return recurrence_by_unrolling.function(b, node) if form == "unrolled" else None

    apply_rewrites(graph, [unroll_if_chosen])
