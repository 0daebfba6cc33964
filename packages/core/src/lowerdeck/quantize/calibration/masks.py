"""Finds the masks ahead of a softmax that calibration never saw in use.

A range leaves room for masked scores only if it knows of them. Calibration on full-length
sequences shows none, and the file would then ignore the padding of every shorter one.
"""

from collections.abc import Callable, Collection

from lowerdeck.ir import Builder, Graph, Node, Trait, Value, ops
from lowerdeck.ir.inference import selects
from lowerdeck.passes import Replacement, rewrite, uniform
from lowerdeck.quantize.calibration.histogram import Histogram

MASK_FLOOR = -9000.0
"""Ahead of a softmax, a number below this is a mask, not data. The mildest in use is -10000."""
CARRY_MASKS = (ops.add, ops.sub, ops.mul, ops.div)
_LEAST_FACTOR = 100
"""A subtracted product with a smaller factor than this is a penalty, not a mask."""

HistogramOf = Callable[[Value], Histogram | None]


@rewrite(ops.sub)
def subtracted_mask_by_sum(b: Builder, node: Node) -> Replacement:
    """Rewrite `x - mask * 1e9` ahead of a softmax as a sum, since ranges know masks as negative."""
    x, subtracted = node.inputs
    product, reader = subtracted.made_by(ops.mul), node.output.only_user
    if not product or not reader or reader.op not in (ops.softmax, ops.log_softmax):
        return None
    for mask, factor in (product.inputs, product.inputs[::-1]):
        if factor.data is not None and (uniform(factor) or 0) >= _LEAST_FACTOR:
            return b.add(x, b.mul(mask, b.constant(-factor.data)))
    return None


def expect_masks(graph: Graph, scores: Collection[Value], histogram_of: HistogramOf) -> list[Node]:
    """Mark each histogram that a mask can reach as masked, and return the masks that were unused.

    `scores` are the values that lead to a softmax.
    """
    reached: dict[Value, Node] = {}
    for node in graph.all_nodes():
        if not node.outputs or node.output not in scores:
            continue
        for mask in _masks_applied_by(node, histogram_of):
            reached.setdefault(node.output, node)
            reached.setdefault(mask, node)
            while mask.producer and Trait.MOVEMENT in mask.producer.op.traits:
                mask = mask.producer.inputs[0]
                reached.setdefault(mask, node)
        if selects(node.op) or node.op in CARRY_MASKS:
            for x in filter(reached.__contains__, node.inputs):
                reached.setdefault(node.output, reached[x])
    histograms = [(histogram_of(x), node) for x, node in reached.items() if x in scores]
    # A mask that calibration did use has already marked all the values that it reaches.
    used = {node for seen, node in histograms if seen and seen.has_masked}
    unused = [(seen, node) for seen, node in histograms if seen and node not in used]
    for seen, _ in unused:
        seen.has_masked = True
    return list(dict.fromkeys(node for _, node in unused))


def is_masked_maximum(node: Node) -> bool:
    """Return whether a node takes the maximum of scores to which a mask has been applied."""
    masking = node.inputs[0].producer if node.op in (ops.amax, ops.argmax) else None
    while masking and masking.op in (ops.reshape, ops.transpose):
        masking = masking.inputs[0].producer
    return bool(masking and _masks_applied_by(masking, lambda value: None))


def _masks_applied_by(node: Node, histogram_of: HistogramOf) -> list[Value]:
    """Return the values in which a node brings masked numbers to the scores."""
    if node.op is ops.where:
        fills = (uniform(x) or 0 for x in node.inputs[1:])
        return [node.output] if min(fills) <= MASK_FLOOR else []
    variables = [x for x in node.inputs if not x.is_constant]
    if node.op is not ops.add or len(variables) < 2:
        return []
    return [x for x in variables if _has_huge_factor(x) or _is_always_zero(histogram_of(x))]


def _has_huge_factor(value: Value) -> bool:
    """Return whether a value is a product such as `(1 - mask) * -1e4`."""
    while moved := value.made_by(ops.reshape, ops.transpose, ops.broadcast, ops.slice):
        value = moved.inputs[0]
    product = value.made_by(ops.mul)
    return bool(product and any(abs(uniform(x) or 0) >= -MASK_FLOOR for x in product.inputs))


def _is_always_zero(seen: Histogram | None) -> bool:
    return bool(seen and seen.low == seen.high == 0 and not seen.has_masked)
