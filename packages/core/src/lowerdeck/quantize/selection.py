"""Decides which nodes are quantized, and their weights' formats, before any range is known."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from lowerdeck.backend import Floats, LoweringTable, Route, Scheme
from lowerdeck.ir import Graph, Node, Precision, Quantization, Value, ops
from lowerdeck.ir.inference import selects
from lowerdeck.ir.ops.layers import LAYERS
from lowerdeck.quantize.chains import inside_chains
from lowerdeck.quantize.layer_schemes import LayerSchemes

INT8_PER_CHANNEL = Quantization(torch.int8, axis=0)
_ROWS_THAT_REPAY_CONVERSION = 8
# A smaller table saves too little for a second lookup, and shorter rows too little for a scale.
_SMALLEST_TABLE, _SHORTEST_ROW = 4096, 8
_LARGE_TABLE_ELEMENTS = 1 << 16


@dataclass
class Selection:
    """The nodes and values of a float graph that are to be quantized."""

    static: dict[Node, Scheme] = field(default_factory=dict)
    """The nodes whose operands and results are quantized, with scales from calibration."""
    dynamic: set[Node] = field(default_factory=set)
    """The layers whose input is quantized at run time."""
    rewritten: set[Node] = field(default_factory=set)
    """The nodes that a pass of the target rewrites once quantized, so they need no lowering."""
    weights: dict[Node, Quantization] = field(default_factory=dict)
    """The format of each layer's weights and each lookup's table, without scales."""
    rounded: Mapping[tuple[Value, Quantization], Value] = field(default_factory=dict)
    """The weights that are rounded already, by float weight and the format selected for it."""
    inside_chains: set[Value] = field(default_factory=set)
    """The values within an elementwise chain, which stay float until a table replaces it."""
    boundary: dict[Value, torch.dtype] = field(default_factory=dict)
    """The type of each input, output and state of the graph that is stored quantized."""
    nested_results: dict[Value, torch.dtype] = field(default_factory=dict)
    """The type of each result of a branch or a loop that is stored quantized."""

    def include(self, nested: "Selection") -> None:
        """Add the selection of a nested graph."""
        self.static |= nested.static
        self.dynamic |= nested.dynamic
        self.rewritten |= nested.rewritten
        self.weights |= nested.weights
        self.inside_chains |= nested.inside_chains
        self.nested_results |= nested.nested_results


def is_float32(value: Value) -> bool:
    """Return whether a value is float32. No other type is ever quantized."""
    return value.dtype == torch.float32


def is_layer(node: Node) -> bool:
    """Return whether a node is a convolution or linear layer with constant weights and bias."""
    return node.op in LAYERS and node.inputs[1].is_constant and node.inputs[2].is_constant


def is_lossless(node: Node) -> bool:
    """Return whether a node adds no error when its result has its one float operand's scale."""
    if not selects(node.op) or sum(map(is_float32, node.inputs)) != 1:
        return False
    if node.op is ops.clamp:
        # A small lower limit guards a division or a logarithm, and must not round to zero.
        return bool((node.attrs.low or 0) <= 0 <= (node.attrs.high or 0))
    return node.op is not ops.pad or node.attrs.value == 0


def dynamic_input_format(layer: Node) -> Quantization:
    """Return int8 with a scale for each row of a linear layer's input, or for each image."""
    rank = layer.inputs[0].rank
    axis = None if rank == 1 else rank - 2 if layer.op is ops.linear else 0
    return Quantization(torch.int8, axis=axis, is_dynamic=True)


def bias_format(activations: torch.dtype) -> Quantization:
    """Return the format of a layer's bias, for activations of this type."""
    if activations.itemsize == 1:
        return Quantization(torch.int32)
    # Sums of 16-bit data have 48 bits, but some NPUs store only 40 of a bias.
    return Quantization(torch.int64, bits=40)


def has_lowering(
    lowerings: LoweringTable,
    node: Node,
    operands: Sequence[Quantization | None],
    result: Quantization | None,
) -> bool:
    """Return whether a lowering would accept a node with these quantized operands and results."""
    inputs = [
        Value(x.type.quantized(quant) if is_float32(x) else x.type, data=x.data)
        for x, quant in zip(node.inputs, operands, strict=True)
    ]
    types = [y.type.quantized(result) if is_float32(y) else y.type for y in node.outputs]
    candidate = Node(node.op, inputs, node.attrs, types, node.origin, node.precision)
    return lowerings.find(candidate) is not None


def select(
    graph: Graph,
    schemes: LayerSchemes,
    lowerings: LoweringTable,
    boundary: dict[Value, torch.dtype],
    kept_float: Collection[Node] = (),
) -> Selection:
    """Select the nodes to quantize. A target with floats gets only those that become faster."""
    selection = Selection(boundary=boundary)
    for node in graph:
        if node not in kept_float and (scheme := schemes.scheme_for(node)):
            add_if_supported(node, scheme, lowerings, selection)
    _add_embeddings(graph, schemes, selection)
    if schemes.default.policy.floats is Floats.NATIVE:
        anchors = {
            node
            for node in selection.static
            if _repays_conversions(node) or schemes.is_named_by_user(node)
        }
        _keep_only_near_anchors(graph, selection, anchors)
    _add_static_tables(graph, schemes, lowerings, selection)
    selection.inside_chains = inside_chains(graph, selection.rewritten & selection.static.keys())
    return selection


def add_if_supported(
    node: Node, scheme: Scheme, lowerings: LoweringTable, selection: Selection
) -> None:
    """Add a node to the selection, if the target can run it under this scheme."""
    has_floats = any(map(is_float32, (*node.inputs, *node.outputs)))
    route = scheme.policy.route(node)
    if not route or not has_floats or node.op is ops.aten or node.subgraphs:
        return
    if is_rewritten := route is not Route.LOWERING:
        selection.rewritten.add(node)
    static = Quantization(scheme.activations) if scheme.activations else None

    def can_run(*operands: Quantization | None) -> bool:
        return is_rewritten or has_lowering(lowerings, node, operands, static)

    if node.op is ops.fake_quantize:
        given = node.attrs.to
        if static and not given.is_dynamic and (is_rewritten or given.dtype == static.dtype):
            selection.static[node] = scheme
    elif is_layer(node):
        x = dynamic_input_format(node) if scheme.is_dynamic else static
        bias = static and bias_format(static.dtype)
        for weights in scheme.weights:
            if _can_hold(weights, node.inputs[1]) and can_run(x, weights, bias):
                selection.weights[node] = weights
                if static:
                    selection.static[node] = scheme
                if scheme.is_dynamic:
                    selection.dynamic.add(node)
                return
    elif static:
        if can_run(*[static] * len(node.inputs)):
            selection.static[node] = scheme
    elif node.op is ops.take and node.inputs[0].is_constant:
        weights = scheme.weights[0]
        if weights.dtype.is_floating_point and _can_hold(weights, node.inputs[0]):
            selection.weights[node] = weights


def _add_embeddings(graph: Graph, schemes: LayerSchemes, selection: Selection) -> None:
    """Under a dynamic scheme, give int8 rows to each table that is large, named or shared.

    Quantizing a table saves no time, so a small one stays float unless the user names it. A table
    that a layer shares would otherwise be stored twice.
    """
    shared = {layer.inputs[1] for layer in selection.dynamic}
    for node in _embedding_lookups(graph):
        table, scheme = node.inputs[0], schemes.scheme_for(node)
        is_large = table.type.max_elements >= _LARGE_TABLE_ELEMENTS
        is_wanted = is_large or table in shared or schemes.is_named_by_user(node)
        is_dynamic = scheme and scheme.is_dynamic
        if is_dynamic and is_wanted and _can_hold(INT8_PER_CHANNEL, table):
            selection.weights[node] = INT8_PER_CHANNEL


def _add_static_tables(
    graph: Graph, schemes: LayerSchemes, lowerings: LoweringTable, selection: Selection
) -> None:
    """Under a static scheme, give 8 bits to each embedding table that is not tiny.

    A table that a layer shares takes that layer's format, so that the file holds it once.
    """
    shared = {_rows_key(x.inputs[1]): each for x, each in selection.weights.items() if is_layer(x)}
    for node in _embedding_lookups(graph):
        table, scheme = node.inputs[0], schemes.scheme_for(node)
        rows, columns = table.type.max_shape
        is_large = rows * columns >= _SMALLEST_TABLE and columns >= _SHORTEST_ROW
        if not is_large or not scheme or not scheme.activations:
            continue
        format = shared.get(_rows_key(table), INT8_PER_CHANNEL)
        format = format if format.width == 8 else INT8_PER_CHANNEL
        if node in selection.static:
            # The lookup would otherwise store its table as it does its result. Where a fallback
            # may run it, the table cannot be shared with a layer on the target.
            has_fallback = scheme.policy.floats is Floats.FALLBACK
            saves_a_copy = _rows_key(table) in shared and not has_fallback
            is_wanted = node in selection.rewritten and (
                saves_a_copy or scheme.activations.itemsize > 1
            )
        else:
            steps = Quantization(format.dtype)
            is_wanted = (
                node in selection.rewritten
                or has_lowering(lowerings, node, [steps, None], steps)
                # A target with no lookup of its own leaves it to a fallback, which copies any type.
                or not has_lowering(lowerings, node, [None, None], None)
            )
        if is_wanted and _can_hold(format, table):
            selection.weights[node] = format


def _rows_key(weight: Value) -> tuple[int, int, int]:
    """Return a key that a matrix shares with its reshapes to the weights of a convolution."""
    assert weight.data is not None
    return weight.data.data_ptr(), len(weight.data), weight.data.numel()


def _embedding_lookups(graph: Graph) -> Iterator[Node]:
    """Yield the lookups of rows in a constant float32 embedding table."""
    for node in graph:
        if node.op is ops.take and Precision.EMBEDDING in node.precision and not node.attrs.axis:
            table = node.inputs[0]
            if table.is_constant and is_float32(table) and table.rank == 2:
                yield node


def _can_hold(format: Quantization, weight: Value) -> bool:
    """Return whether a format fits a weight's shape, and can represent its largest elements."""
    assert weight.data is not None
    if format.block and (weight.rank != 2 or weight.data.shape[1] % format.block):
        return False
    if not weight.data.numel():
        return False
    largest = torch.finfo(format.dtype if format.dtype.is_floating_point else torch.float32).max
    return bool(-largest <= weight.data.amin() and weight.data.amax() <= largest)


def _repays_conversions(node: Node) -> bool:
    """Return whether a node is worth quantizing even if its neighbours are all float."""
    if node.op is ops.matmul:
        return min(node.output.type.max_shape[-2:]) >= _ROWS_THAT_REPAY_CONVERSION
    return is_layer(node) or node.op is ops.fake_quantize


def _keep_only_near_anchors(graph: Graph, selection: Selection, anchors: set[Node]) -> None:
    """Deselect the nodes whose quantization would add rounding error and save no conversion.

    `anchors` are worth quantizing on their own, and always stay. Another node stays if its operands
    are quantized, and it either is lossless or leads to an anchor or a quantized output.
    """
    nodes = [node for node in graph if node in selection.static]

    def with_quantized_operands(candidates: set[Node]) -> set[Node]:
        kept: set[Node] = set()
        for node in filter(candidates.__contains__, nodes):
            operands = [x for x in node.inputs if is_float32(x) and not x.is_constant]
            are_quantized = all(
                x.producer in kept if x.producer else x in selection.boundary for x in operands
            )
            if node in anchors or (operands and are_quantized):
                kept.add(node)
        return kept

    possible, needed = with_quantized_operands(set(nodes)), set(anchors)
    for node in reversed(nodes):
        if node in possible and any(
            y in selection.boundary or not needed.isdisjoint(y.users) for y in node.outputs
        ):
            needed.add(node)
    chosen = with_quantized_operands(needed | set(filter(is_lossless, nodes)))
    selection.static = {node: selection.static[node] for node in nodes if node in chosen}
