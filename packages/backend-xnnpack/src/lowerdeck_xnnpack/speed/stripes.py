"""Runs a chain of layers on a few rows at a time, so that its large tensors stay in the cache.

Whether that pays depends on the sizes and speeds of a processor's caches, and the rows that two
stripes share are computed twice. So only timing ever picks this form.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops, with_size
from lowerdeck_xnnpack import schema

_ROWS = 1
"""The axis that is divided: an image's height, or a sequence's length."""
_LARGE_BYTES = 1 << 20
_STRIPE_BYTES = 1 << 19
"""The size to aim at for a stripe of a chain's largest tensor."""
_WINDOWED = (ops.conv, ops.max_pool)
_MOST_WINDOWS = 2
"""The most layers in a chain that read neighbouring rows. Each one widens the overlap."""
_MOST_ARITHMETIC = 1.25
"""How much arithmetic the stripes may take together, as a multiple of the chain's own."""
_MOST_WEIGHT_BYTES = 4 << 20
"""The most memory for a chain's weights, of which the runtime packs a copy for each stripe."""

_Needs = dict[Value, range]
"""The rows of each value of a chain that one stripe computes."""


def choose_stripes(graph: Graph, compilation: Compilation) -> None:
    """Offer to run each chain of layers with large tensors between them in stripes."""
    for chain in list(_chains(graph)):
        forms = {f"stripes-{len(each)}": each for each in _divisions(chain)}
        costs = {"whole": 0.0, **dict.fromkeys(forms, math.inf)}
        if stripes := forms.get(compilation.choices.choose("stripes", chain, costs)):
            _run_in_stripes(graph, chain, stripes)


def _chains(graph: Graph) -> Iterator[list[Node]]:
    """Yield runs of consecutive nodes that work row by row, while a large result is in use.

    A chain also takes in the nodes just before it, from the last window whose result is half large.
    """
    chain: list[Node] = []
    lead: list[Node] = []
    readers: set[Node] = set()
    for node in (*graph, graph.end):
        fits = _works_by_rows(node)
        windows = sum(map(_reads_neighbours, (*chain, node))) if fits else 0
        if chain and not (fits and readers and windows <= _MOST_WINDOWS):
            if any(_is_large(x) for x in {each.output for each in chain} - set(_results(chain))):
                yield chain
            chain, readers = [], set()
        if not fits:
            lead = []
        elif chain or _is_large(node.output):
            chain += [*([] if _reads_neighbours(node) else lead), node]
            lead = []
            readers.discard(node)
            readers.update(node.output.users if _is_large(node.output) else ())
        elif _reads_neighbours(node):
            lead = [node] if 2 * node.output.type.max_bytes >= _LARGE_BYTES else []
        elif lead:
            lead.append(node)


def _is_large(value: Value) -> bool:
    return value.type.max_bytes >= _LARGE_BYTES


def _results(chain: Sequence[Node]) -> list[Value]:
    """Return the values that a chain computes for other nodes."""
    return [node.output for node in chain if not node.output.users.keys() <= set(chain)]


def _works_by_rows(node: Node) -> bool:
    """Return whether each row of a float node's result depends only on a few rows of its inputs."""
    values = (*node.inputs, *node.outputs)
    if len(node.outputs) != 1 or node.output.rank < 3:
        return False
    if not all(x.dtype == torch.float32 and x.type.is_static for x in values):
        return False
    if node.op in (*_WINDOWED, ops.linear):
        # Under padding as high as the window, a stripe could read no row at all.
        is_dense = node.op is ops.linear or max(node.attrs.padding[0]) < _reach(node)
        return is_dense and all(x.is_constant for x in node.inputs[1:])
    if node.op is ops.concat:
        return bool(node.attrs.axis != _ROWS)
    if node.op is ops.reshape:
        return node.inputs[0].shape[: _ROWS + 1] == node.output.shape[: _ROWS + 1]
    return Trait.ELEMENTWISE in node.op.traits and all(x.rank == node.output.rank for x in values)


def _reach(node: Node) -> int:
    """Return how many rows the window of a convolution or a pool spans."""
    taps = node.inputs[1].shape[_ROWS] if node.op is ops.conv else node.attrs.window[0]
    return int((taps - 1) * node.attrs.dilation[0] + 1)


def _reads_neighbours(node: Node) -> bool:
    return node.op in _WINDOWED and _reach(node) > node.attrs.stride[0]


def _height(value: Value) -> int:
    return value.type.max_shape[_ROWS]


def _window_rows(node: Node, rows: range) -> range:
    """Return the rows that a node's windows cover. Those beyond the input are its padding."""
    stride, before = node.attrs.stride[0], node.attrs.padding[0][0]
    return range(rows.start * stride - before, rows[-1] * stride - before + _reach(node))


def _rows_read(node: Node, rows: range) -> dict[int, range]:
    """Map the index of each operand that is divided to its rows behind these rows of the result."""
    if node.op in _WINDOWED:
        covered = _window_rows(node, rows)
        return {0: range(max(covered.start, 0), min(covered.stop, _height(node.inputs[0])))}
    operands = node.inputs[:1] if node.op is ops.linear else node.inputs
    return {i: rows for i, x in enumerate(operands) if _height(x) == _height(node.output)}


def _divisions(chain: Sequence[Node]) -> Iterator[list[_Needs]]:
    """Yield the ways to divide a chain that are worth timing."""
    results, largest = _results(chain), max(node.output.type.max_bytes for node in chain)
    weights = sum(x.type.max_bytes for node in chain for x in node.inputs if x.is_constant)
    if any(_height(node.output) == 1 for node in chain):
        return
    # One node joins only so many stripes. More are copied twice.
    for count in sorted({math.ceil(largest / _STRIPE_BYTES), schema.MAX_CONCAT_INPUTS}):
        if count > min(map(_height, results)) or count * weights > _MOST_WEIGHT_BYTES:
            continue
        shares = ({y: _share(y, index, count) for y in results} for index in range(count))
        stripes = [_needs(chain, each) for each in shares]
        arithmetic = sum(
            node.arithmetic * len(needs[node.output]) / _height(node.output)
            for node, needs in itertools.product(chain, stripes)
        )
        if arithmetic <= _MOST_ARITHMETIC * sum(node.arithmetic for node in chain):
            yield stripes


def _share(value: Value, index: int, count: int) -> range:
    return range(_height(value) * index // count, _height(value) * (index + 1) // count)


def _needs(chain: Sequence[Node], results: _Needs) -> _Needs:
    """Work backwards from some rows of a chain's results to the rows of its other values."""
    needs = dict(results)
    for node in reversed(chain):
        for index, rows in _rows_read(node, needs[node.output]).items():
            known = needs.get(node.inputs[index], rows)
            needs[node.inputs[index]] = range(
                min(known.start, rows.start), max(known.stop, rows.stop)
            )
    return needs


def _run_in_stripes(graph: Graph, chain: Sequence[Node], stripes: Sequence[_Needs]) -> None:
    b = Builder.at(graph, chain[-1])
    parts: dict[Value, list[Value]] = {y: [] for y in _results(chain)}
    for index, needs in enumerate(stripes):
        stripe = _Stripe(b, needs)
        for node in chain:
            stripe.compute(node)
        for y, pieces in parts.items():
            pieces.append(stripe.rows_of(y, _share(y, index, len(stripes))))
    for y, pieces in parts.items():
        graph.replace_uses(y, b.concat(*pieces, axis=_ROWS))
    for node in reversed(chain):
        graph.erase_if_unused(node)


class _Stripe:
    """Builds a chain's nodes again for one stripe."""

    def __init__(self, b: Builder, needs: _Needs) -> None:
        self._b, self._needs = b, needs
        self._computed: dict[Value, Value] = {}

    def rows_of(self, value: Value, rows: range) -> Value:
        """Return some rows of a value, from this stripe's part of it if the chain computes it."""
        first = self._needs[value].start if value in self._computed else 0
        return self._b.narrow(
            self._computed.get(value, value), _ROWS, rows.start - first, len(rows)
        )

    def compute(self, node: Node) -> None:
        rows = self._needs[node.output]
        read = _rows_read(node, rows)
        changes: dict[str, Any] = {}
        if node.op in _WINDOWED:
            covered = _window_rows(node, rows)
            sides = read[0].start - covered.start, covered.stop - read[0].stop
            changes["padding"] = (sides, *node.attrs.padding[1:])
        elif node.op is ops.reshape:
            changes["shape"] = with_size(node.output.shape, _ROWS, len(rows))
        self._b.inherit(node)
        operands = [self.rows_of(x, read[i]) if i in read else x for i, x in enumerate(node.inputs)]
        self._computed[node.output] = self._b.like(node, *operands, **changes)
