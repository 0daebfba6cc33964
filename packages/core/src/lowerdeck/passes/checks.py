"""Finds the part of a graph that serves only its checks."""

from lowerdeck.ir import Graph, Node, ops


def nodes_for_checks(graph: Graph) -> set[Node]:
    """Return the checks of a graph, and the nodes whose results only those checks depend on."""
    found: set[Node] = set()
    for node in reversed(list(graph)):
        users = [user for value in node.outputs for user in value.users]
        if node.op is ops.check or (users and found.issuperset(users)):
            found.add(node)
    return found
