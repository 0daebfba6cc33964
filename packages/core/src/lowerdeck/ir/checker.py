"""Checks that a graph keeps the rules of the IR."""

from lowerdeck.errors import InvalidGraphError
from lowerdeck.ir import dims
from lowerdeck.ir.graph import Graph, Node, Value
from lowerdeck.ir.inference import infer_types
from lowerdeck.ir.op import require
from lowerdeck.ir.types import TensorType


def types_agree(left: TensorType, right: TensorType) -> bool:
    """Return whether two types can describe the same tensor.

    This is weaker than equality, since one dynamic size can be written in several ways.
    """
    if left == right:
        return True
    is_alike = (left.dtype, left.rank, left.quant) == (right.dtype, right.rank, right.quant)
    return is_alike and all(map(dims.may_equal, left.shape, right.shape))


def check_graph(graph: Graph) -> None:
    """Check a graph's structure and types, and raise `InvalidGraphError` at the first fault."""
    graphs = list(graph.all_graphs())
    require(len(set(graphs)) == len(graphs), "two nodes share a nested graph")
    _check_nodes(graph)


def _check_nodes(graph: Graph) -> None:
    defined = {*graph.inputs, *graph.states}
    for node in (*graph, graph.end):
        try:
            _check_node(node, defined)
        except InvalidGraphError as error:
            raise InvalidGraphError(f"{node.op} at {node.origin}: {error}") from None
        defined.update(node.outputs)
    for target, value in graph.updates.items():
        require(target in graph.inputs or target in graph.states, "an update has no target")
        require(
            types_agree(target.type, value.type), f"the update of {target.name} changes its type"
        )


def _check_node(node: Node, defined: set[Value]) -> None:
    for value in node.inputs:
        require(node in value.users, "it is missing from an operand's users")
        if value.data is None:
            require(value in defined, "it reads a value that is not defined before it")
        else:
            require(
                value.type.shape == tuple(value.data.shape),
                "a constant's shape does not match its type",
            )
    quant = node.output.quant if node.outputs else None
    types = infer_types(node.op, [value.type for value in node.inputs], node.attrs, quant)
    require(len(types) == len(node.outputs), "it has the wrong number of results")
    for value, type in zip(node.outputs, types, strict=True):
        require(types_agree(value.type, type), f"its result is {value.type}, but should be {type}")
        require(
            all(value in user.inputs for user in value.users),
            "a result lists a user that does not read it",
        )
    for nested in node.subgraphs:
        require(not nested.states and not nested.updates, "a nested graph has state")
        _check_nodes(nested)
