"""Decides which nodes are quantized, and in what form, before any range is known."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from lowerdeck.backend import Floats, LoweringTable, Route, Scheme
from lowerdeck.ir import Graph, Node, Precision, Quantization, Value, ops, selects
from lowerdeck.quantize.chains import inside_chains
from lowerdeck.quantize.precision import Precisions

LAYERS = (ops.conv, ops.conv_transpose, ops.linear)
_INT8_ROWS = Quantization(torch.int8, axis=0)


@dataclass
class Selection:
    static: dict[Node, Scheme] = field(default_factory=dict)
    """Nodes whose operands and results are quantized, with scales fixed ahead."""
    rewritten: set[Node] = field(default_factory=set)
    dynamic: set[Node] = field(default_factory=set)
    """Layers whose input is quantized at run time."""
    weights: dict[Node, Quantization] = field(default_factory=dict)
    """The form of a layer's weights, or of a lookup's table, less the scales."""
    inside_chains: set[Value] = field(default_factory=set)
    ends: dict[Value, torch.dtype] = field(default_factory=dict)
    """The graph's quantized inputs, outputs and state."""


def is_real(value: Value) -> bool:
    """Only these are ever quantized: never integers or booleans."""
    return value.dtype == torch.float32


def is_layer(node: Node) -> bool:
    return node.op in LAYERS and node.inputs[1].is_constant and node.inputs[2].is_constant


def is_exact(node: Node) -> bool:
    """Whether a node, on the scale of its one real operand, adds no error of its own."""
    if not selects(node.op) or sum(map(is_real, node.inputs)) != 1:
        return False
    if node.op is ops.clamp:
        # A small floor guards a division or a logarithm, and must not round to zero.
        return bool((node.attrs.low or 0) <= 0 <= (node.attrs.high or 0))
    return node.op is not ops.pad or node.attrs.value == 0


def dynamic_input(layer: Node) -> Quantization:
    """A scale for each row of a linear layer's input, or for each image of a convolution's."""
    rank = layer.inputs[0].rank
    axis = None if rank == 1 else rank - 2 if layer.op is ops.linear else 0
    return Quantization(torch.int8, axis=axis, is_dynamic=True)


def bias_form(activations: torch.dtype) -> Quantization:
    is_wide = activations.itemsize > 1
    # Sums of 16-bit data have 48 bits, but some NPUs store only 40 of a bias.
    return Quantization(torch.int64, bits=40) if is_wide else Quantization(torch.int32)


def accepts(
    lowerings: LoweringTable,
    node: Node,
    operands: Sequence[Quantization | None],
    result: Quantization | None,
) -> bool:
    """Whether the target would take a node with its real operands and results so quantized."""
    inputs = [
        Value(x.type.quantized(quant) if is_real(x) else x.type, data=x.data)
        for x, quant in zip(node.inputs, operands, strict=True)
    ]
    types = [y.type.quantized(result) if is_real(y) else y.type for y in node.outputs]
    return (
        lowerings.find(Node(node.op, inputs, node.attrs, types, node.origin, node.precision))
        is not None
    )


def select(
    graph: Graph,
    precisions: Precisions,
    lowerings: LoweringTable,
    ends: dict[Value, torch.dtype],
    kept_float: Collection[Node] = (),
) -> Selection:
    selection = Selection(ends=ends)
    for node in graph:
        scheme = precisions.of(node)
        if scheme and node.op is not ops.aten and not node.body and node not in kept_float:
            consider(node, scheme, lowerings, selection)
    _select_embeddings(graph, precisions, selection)
    if precisions.default.policy.floats is Floats.NATIVE:
        anchors = {
            n
            for n in selection.static
            if is_layer(n)
            or n.op is ops.fake_quantize
            or precisions.is_exception(n)
            or _is_large_product(n)
        }
        keep_worthwhile(graph, selection, anchors)
    selection.inside_chains = inside_chains(graph, selection.rewritten & selection.static.keys())
    return selection


def consider(
    node: Node,
    scheme: Scheme,
    lowerings: LoweringTable,
    selection: Selection,
) -> None:
    """Add a node to the selection, if the target can run it under this scheme."""
    route = scheme.policy.route(node)
    if not route or not any(map(is_real, (*node.inputs, *node.outputs))):
        return
    if is_rewritten := route is not Route.LOWERING:
        selection.rewritten.add(node)
    static = Quantization(scheme.activations) if scheme.activations else None
    forms = scheme.weights
    if node.op is ops.fake_quantize:
        mark = node.attrs.to
        if static and not mark.is_dynamic and (is_rewritten or mark.dtype == static.dtype):
            selection.static[node] = scheme
    elif is_layer(node):
        x = dynamic_input(node) if scheme.is_dynamic else static
        bias = static and bias_form(static.dtype)
        for form in forms:
            if _can_hold(form, node.inputs[1]) and (
                is_rewritten or accepts(lowerings, node, [x, form, bias], static)
            ):
                selection.weights[node] = form
                selection.static |= {node: scheme} if static else {}
                selection.dynamic |= {node} if scheme.is_dynamic else set()
                return
    elif static:
        if is_rewritten or accepts(lowerings, node, [static] * len(node.inputs), static):
            selection.static[node] = scheme
    elif node.op is ops.take and node.inputs[0].is_constant:
        is_narrow_float = forms[0].dtype.is_floating_point
        if is_narrow_float and _can_hold(forms[0], node.inputs[0]):
            selection.weights[node] = forms[0]


def _select_embeddings(graph: Graph, precisions: Precisions, selection: Selection) -> None:
    """Under a dynamic scheme, a table gets int8 rows if the user names it, or a layer shares it.

    Rounding a table saves no time, so it is not done unasked. But a shared one would otherwise be
    stored twice, and be most of the file.
    """
    shared = {layer.inputs[1] for layer in selection.dynamic}
    for node in graph:
        if node.op is not ops.take or Precision.EMBEDDING not in node.precision:
            continue
        table, scheme = node.inputs[0], precisions.of(node)
        is_plain = table.is_constant and is_real(table) and table.rank == 2 and not node.attrs.axis
        is_wanted = (
            scheme and scheme.is_dynamic and (table in shared or precisions.is_exception(node))
        )
        if is_plain and is_wanted and _can_hold(_INT8_ROWS, table):
            selection.weights[node] = _INT8_ROWS


def _is_large_product(node: Node) -> bool:
    return node.op is ops.matmul and min(node.output.type.max_shape[-2:]) >= 8


def _can_hold(form: Quantization, weight: Value) -> bool:
    assert weight.data is not None
    if form.block and (weight.rank != 2 or weight.data.shape[1] % form.block):
        return False
    if not weight.data.numel():
        return False
    largest = torch.finfo(form.dtype if form.dtype.is_floating_point else torch.float32).max
    return bool(-largest <= weight.data.amin() and weight.data.amax() <= largest)


def keep_worthwhile(graph: Graph, selection: Selection, anchors: set[Node]) -> None:
    """Beside the anchors, quantize only what lies between quantized values, or is exact on them.

    Anything else would round once more, and save no conversion.
    """
    nodes = [node for node in graph if node in selection.static]

    def fed_quantized(wanted: set[Node]) -> set[Node]:
        kept: set[Node] = set()
        for node in filter(wanted.__contains__, nodes):
            operands = [x for x in node.inputs if is_real(x) and not x.is_constant]
            is_fed = all(
                x.producer in kept if x.producer else x in selection.ends for x in operands
            )
            if node in anchors or (operands and is_fed):
                kept.add(node)
        return kept

    possible, needed = fed_quantized(set(nodes)), set(anchors)
    for node in reversed(nodes):
        if node in possible and any(
            y in selection.ends or not needed.isdisjoint(y.users) for y in node.outputs
        ):
            needed.add(node)
    chosen = fed_quantized(needed | set(filter(is_exact, nodes)))
    selection.static = {node: selection.static[node] for node in nodes if node in chosen}
