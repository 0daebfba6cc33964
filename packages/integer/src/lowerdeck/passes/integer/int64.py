"""Keeps a model's integer arithmetic exact on a target that has only int32.

Such a target holds an int64 in 32 bits, and its int32 sums saturate or are undefined where
PyTorch's wrap around. So each value that is not proved to fit is split into several int32s, or left
to a processor that has int64, or checked at run time.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import (
    Replacement,
    apply_rewrites,
    fits,
    forget_ranges,
    integer_pow_by_squaring,
    may_overflow,
    merge_duplicates,
    rewrite,
    value_range,
)
from lowerdeck.passes.integer.fixed import ROOM, Fixed
from lowerdeck.passes.integer.indices import SMALL, is_graph_input
from lowerdeck.passes.integer.int64_operators import (
    SplitInteger,
    can_emulate,
    emulate,
    may_exceed_int32,
    sign_word,
)


def emulate_int64(
    graph: Graph,
    splits: Callable[[Node], bool],
    *,
    has_fallback: bool,
    int64_state: Collection[Value] = (),
) -> None:
    """Rewrite the nodes whose integers may not fit in int32. Run it before `lower_to_integers`.

    Args:
        graph: A graph whose int64 inputs can be read through `high_word`.
        splits: Returns whether the target wants a node emulated in int32, where that is possible.
        has_fallback: Whether a processor with int64 runs the other nodes and takes the results.
            Without one, a check fails the call if their operands or a result do not fit.
        int64_state: The state that is stored in 64 bits even without a fallback.
    """
    forget_ranges(graph)
    # A `pow` is still there if the target refused the int64 constants of its decomposition.
    apply_rewrites(graph, [integer_pow_by_squaring, quantized_cast_of_int64])
    forget_ranges(graph)
    unproved = [node for node in graph if _is_unproved(node)]
    if has_fallback:
        # A reshape of an input is an alias, which costs the fallback nothing.
        unproved = [n for n in unproved if not (n.op is ops.reshape and is_graph_input(n.output))]
    chosen = {node for node in unproved if can_emulate(node) and splits(node)}
    if has_fallback:
        chosen -= _connected_by_large_values([node for node in unproved if node not in chosen])

    splitter = _Splitter(graph, has_fallback)
    for node in unproved:
        if node in chosen:
            splitter.split(node)
        else:
            splitter.restore_operands(node)
    splitter.restore_results(int64_state)
    if unproved:
        graph.erase_unused()
        merge_duplicates(graph)


@rewrite(ops.cast)
def quantized_cast_of_int64(b: Builder, node: Node) -> Replacement:
    """Rewrite a cast between large integers and a quantized tensor to go through a scaled int32.

    Only int32 converts to or from a quantized tensor, so the scaling is done on integers.
    """
    (x,), result = node.inputs, node.output
    if x.quant and result.dtype in (torch.int32, torch.int64) and value_range(result)[1] > ROOM:
        if not x.quant.is_per_tensor or x.dtype.is_floating_point:
            return None
        steps = b.cast(Fixed.of(b, x).in_int32().value, torch.int64)
        return b.cast(b.mul(steps, min(round(x.quant.scale), 2**63 - 1)), result.dtype)
    if not result.quant or not may_exceed_int32(x):
        return None
    quant = result.quant
    reach = quant.scale * 2**quant.width
    unit = 2 ** max(math.ceil(math.log2(2 * reach / SMALL)), 0)
    units = b.clamp(b.floor_div(x, unit) if unit > 1 else x, 1 - SMALL, SMALL - 1)
    quantized = b.like(node, units, quant=replace(quant, scale=quant.scale / unit))
    return b.reinterpret(quantized, to=quant) if unit > 1 else quantized


def _is_unproved(node: Node) -> bool:
    """Return whether a node has integers that are not proved to fit in int32."""
    # `any` would stop early, and every range must be cached before an operand is split.
    if [x for x in (*node.inputs, *node.outputs) if may_exceed_int32(x)]:
        # The sums of quantized layers have 48 bits, which the target keeps.
        return not is_quantized_sum(node)
    if node.op is ops.clamp and node.output.dtype == torch.int64:
        return any(abs(limit or 0) >= 2**31 for limit in (node.attrs.low, node.attrs.high))
    return node.output.dtype == torch.int32 and may_overflow(node)


def is_quantized_sum(node: Node) -> bool:
    """Return whether a node computes, moves or rescales the accumulator of a quantized layer."""
    while node.op in (ops.rescale, ops.reshape, ops.transpose, ops.slice, ops.concat, ops.pad):
        if not node.inputs[0].producer:
            return False
        node = node.inputs[0].producer
    return node.op.qualified_name.startswith("integer_")


def _connected_by_large_values(nodes: list[Node]) -> set[Node]:
    """Return these nodes, and all that are linked to them by values that may exceed int32.

    If the fallback runs one of them it runs them all, which saves calls and conversions.
    """
    found, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        for x in (*node.inputs, *node.outputs):
            if x.producer and may_exceed_int32(x) and not is_graph_input(x):
                linked = [each for each in (x.producer, *x.users) if each.outputs]
                pending += [each for each in linked if each not in found]
                found.update(linked)
    return found


class _Splitter:
    """Replaces nodes by their emulation in int32, and joins the words again for other users."""

    def __init__(self, graph: Graph, has_fallback: bool) -> None:
        self._graph, self._has_fallback = graph, has_fallback
        self._split: dict[Value, SplitInteger] = {}

    def split(self, node: Node) -> None:
        b, old = Builder.at(self._graph, node), node.output
        result = emulate(b, node, lambda x: self._read(b, x))
        if isinstance(result, SplitInteger):
            result = result.within(*map(int, value_range(old)))
            if may_exceed_int32(old):
                self._split[old] = result
                return
            result = result.words[0]
        self._graph.replace_uses(old, b.broadcast(b.cast(result, old.dtype), old.shape))

    def restore_operands(self, node: Node) -> None:
        """Give a node that is not split its operands as single tensors."""
        b = Builder.at(self._graph, node)
        for x in dict.fromkeys(node.inputs):
            if may_exceed_int32(x) and not x.is_constant:
                whole = self._restored(
                    b, x, self._has_fallback, f"An operand of `{node.origin.op}`"
                )
                self._graph.replace_uses(x, whole, [node])

    def restore_results(self, int64_state: Collection[Value]) -> None:
        """Give the graph its outputs and updates as single tensors."""
        graph = self._graph

        def restored(x: Value, keeps_64_bits: bool) -> Value:
            if not may_exceed_int32(x) or x.is_constant:
                return x
            b = Builder(graph, origin=x.producer.origin) if x.producer else Builder(graph)
            return self._restored(b, x, keeps_64_bits or self._has_fallback, "A result")

        graph.set_results(
            [restored(x, False) for x in graph.outputs],
            {target: restored(x, target in int64_state) for target, x in graph.updates.items()},
        )

    def _restored(self, b: Builder, x: Value, keeps_64_bits: bool, role: str) -> Value:
        """Join a value's words into one int64 tensor.

        Without `keeps_64_bits` only the lower word is kept, and a check fails the call if that
        loses anything. `role` names the value in the check's message.
        """
        # A dynamic shape is refused later, and a check would only add to that message.
        if x not in self._split and (keeps_64_bits or not x.type.is_static):
            return x
        lower, upper = (b.broadcast(word, x.shape) for word in self._read(b, x).words)
        if keeps_64_bits:
            return b.join_words(lower, upper)
        b.check(
            b.equal(upper, sign_word(b, lower)),
            message=f"{role} does not fit in int32, in which this file holds it, at {b.origin}. "
            "Bring it into range in the model, as `%` or `clamp` does.",
        )
        return b.cast(lower, torch.int64)

    def _read(self, b: Builder, x: Value) -> SplitInteger:
        if x in self._split:
            return replace(self._split[x], b=b)
        low, high = map(int, value_range(x))
        lower = b.cast(x, torch.int32)
        return SplitInteger(
            b, low, high, (lower,) if fits(x, torch.int32) else (lower, b.high_word(x))
        )
