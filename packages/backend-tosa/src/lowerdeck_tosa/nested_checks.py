"""The pass that moves the checks of branches and loops to the main graph, which alone reports them.

The outcome of each such check becomes one more result of the node around it.
"""

from lowerdeck.backend import Compilation
from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck.passes import Pass, Replacement, apply_rewrites, rewrite


def _outcomes(graph: Graph) -> dict[Node, Value]:
    """Compute the outcome of each check of a graph, as a boolean of rank 0."""
    found = {}
    for check in graph:
        if check.op is ops.check:
            b = Builder.at(graph, check)
            flat = b.flatten(check.inputs[0])
            found[check] = b.reshape(flat if flat.shape == (1,) else b.amin(flat, axes=[0]), ())
    return found


def _check_results(
    b: Builder, node: Node, checks: list[Node], operands: list[Value], **changes: int
) -> Replacement:
    """Emit a node again, once its graphs give the checks' outcomes last, and check those."""
    for graph in node.subgraphs:
        for check in filter(checks.__contains__, graph):
            graph.erase(check)
    results = b.emit(node.op, operands, **vars(node.attrs) | changes)
    for check, passed in zip(checks, results[len(node.outputs) :], strict=True):
        b.inherit(check)
        b.check(passed, **vars(check.attrs))
    return results[: len(node.outputs)]


@rewrite(ops.cond)
def _out_of_branches(b: Builder, node: Node) -> Replacement:
    """Let each branch return the outcomes of its checks, and true for those of the other."""
    outcomes = {graph: _outcomes(graph) for graph in node.subgraphs}
    checks = [check for own in outcomes.values() for check in own]
    if not checks:
        return None
    for graph, own in outcomes.items():
        graph.set_results([*graph.outputs, *(own.get(x) or b.constant(True) for x in checks)])
    return _check_results(b, node, checks, list(node.inputs))


@rewrite(ops.while_loop)
def _out_of_loop(b: Builder, node: Node) -> Replacement:
    """Carry the outcome of each check, and end the loop at the first failure."""
    body, count = node.attrs.body, node.attrs.carried
    if not (outcomes := _outcomes(body)):
        return None
    step, (goes_on, *carried) = Builder.at(body, node, body.end), body.outputs
    for passed in outcomes.values():
        goes_on = step.logical_and(goes_on, passed)
    body.inputs[count:count] = [Value(passed.type) for passed in outcomes.values()]
    body.set_results([goes_on, *carried, *outcomes.values()])
    operands = list(node.inputs)
    operands[count:count] = [b.constant(True) for _ in outcomes]
    return _check_results(b, node, list(outcomes), operands, carried=count + len(outcomes))


def _move_out(compilation: Compilation) -> None:
    for graph in reversed(compilation.module.graphs):
        apply_rewrites(graph, [_out_of_branches, _out_of_loop])


NESTED_CHECKS = Pass("nested-checks", _move_out)
"""The pass that moves checks out of branches and loops. It follows all passes that add checks."""
