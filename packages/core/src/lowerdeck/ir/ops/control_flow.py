"""Branches and loops, the operators that run nested graphs.

Each passes its last operands to its graphs as their inputs, and has one result for each of their
outputs. A loop's first operands are *carried*: each step's first outputs replace them for the next
step. Operands that are neither carried nor sliced are *invariant*, and are the same in every run.
Quantized tensors enter and leave a nested graph as they are stored.
"""

from collections.abc import Iterator, Sequence

import torch

from lowerdeck import limits
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import dims
from lowerdeck.ir.checker import types_agree
from lowerdeck.ir.graph import Graph, Node, Value
from lowerdeck.ir.interpreter import run_nested, size_in_call
from lowerdeck.ir.op import Trait, operator, require
from lowerdeck.ir.types import TensorType

_TRAITS = Trait.CONTROL_FLOW | Trait.STORED
_BOOLEAN = TensorType(torch.bool, ())


class EndlessLoopError(LowerdeckError, RuntimeError):
    """The interpreter has given up on a `while_loop` that does not end."""


def most_runs(node: Node) -> int:
    """Return how often a node runs its nested graphs, for counts of work and estimates of time.

    That is a `scan`'s largest number of steps, and else 1, since data decides the real number.
    """
    return int(node.inputs[node.attrs.carried].type.max_shape[0]) if node.op is scan else 1


def nodes_with_runs(graph: Graph, runs: int = 1) -> Iterator[tuple[Node, int]]:
    """Yield each node at any depth, with the product of `most_runs` of the loops around it."""
    for node in graph:
        yield node, runs
        for nested in node.subgraphs:
            yield from nodes_with_runs(nested, runs * most_runs(node))


def _steps_per_element(node: Node) -> int:
    work = most_runs(node) * sum(inner.arithmetic for graph in node.subgraphs for inner in graph)
    return -(-work // max(1, node.output.type.max_elements))


def _require_types(values: Sequence[Value], types: Sequence[TensorType], subject: str) -> None:
    agree = len(values) == len(types) and all(map(types_agree, (x.type for x in values), types))
    require(agree, f"{subject} have the wrong types")


def _cond_types(
    predicate: TensorType, *operands: TensorType, if_true: Graph, if_false: Graph
) -> Sequence[TensorType]:
    require(predicate == _BOOLEAN, "the predicate is not a boolean of rank 0")
    results = [value.type for value in if_true.outputs]
    require(bool(results), "the branches have no outputs")
    for branch in (if_true, if_false):
        _require_types(branch.inputs, operands, "a branch's inputs")
    _require_types(if_false.outputs, results, "a branch's outputs")
    return results


@operator(_cond_types, _TRAITS, _steps_per_element)
def cond(
    predicate: torch.Tensor, *operands: torch.Tensor, if_true: Graph, if_false: Graph
) -> Sequence[torch.Tensor]:
    """Run one of two graphs on the operands, as a boolean of rank 0 decides."""
    return run_nested(if_true if predicate else if_false, operands)


def _while_types(*operands: TensorType, body: Graph, carried: int) -> Sequence[TensorType]:
    require(carried > 0 and operands[0] == _BOOLEAN, "it does not carry a boolean of rank 0 first")
    _require_types(body.inputs, operands, "the body's inputs")
    _require_types(body.outputs, operands[:carried], "the body's outputs")
    return operands[:carried]


@operator(_while_types, _TRAITS, _steps_per_element)
def while_loop(*operands: torch.Tensor, body: Graph, carried: int) -> Sequence[torch.Tensor]:
    """Run a graph for as long as the first carried value, a boolean of rank 0, is true.

    The operands are the `carried` values and then the invariant ones. `body` maps them all to the
    next carried values, so it also computes whether to go on. The results are the last of those.
    """
    current, invariant = operands[:carried], operands[carried:]
    for _ in range(limits.LOOP_STEPS):
        if not current[0]:
            return current
        current = tuple(run_nested(body, [*current, *invariant]))
    raise EndlessLoopError(f"A `while_loop` has not ended after {limits.LOOP_STEPS:,} steps.")


def _scan_types(
    *operands: TensorType, body: Graph, carried: int, sequences: int, reverse: bool
) -> Sequence[TensorType]:
    initial, xs = operands[:carried], operands[carried : carried + sequences]
    require(bool(xs) and all(x.rank for x in xs), "it has no sequence")
    require(bool(body.outputs), "the body has no outputs")
    steps = xs[0].shape[0]
    require(all(dims.may_equal(x.shape[0], steps) for x in xs), "the sequences differ in length")
    rows = [x.with_shape(x.shape[1:]) for x in xs]
    invariant = operands[carried + sequences :]
    _require_types(body.inputs, [*initial, *rows, *invariant], "the body's inputs")
    _require_types(body.outputs[:carried], initial, "the body's outputs")
    return [*initial, *(y.type.with_shape((steps, *y.shape)) for y in body.outputs[carried:])]


@operator(_scan_types, _TRAITS, _steps_per_element)
def scan(
    *operands: torch.Tensor, body: Graph, carried: int, sequences: int, reverse: bool
) -> Sequence[torch.Tensor]:
    """Run a graph once for each row of some sequences, from the first row or in `reverse`.

    The operands are the `carried` values, the `sequences`, and the invariant values. `body` takes
    them with one row in place of each sequence, and gives the next carried values and then any
    further outputs. The results are the last carried values, and each further output's rows,
    stacked in the order of the sequences.
    """
    current, xs = operands[:carried], operands[carried : carried + sequences]
    invariant, steps = operands[carried + sequences :], range(len(xs[0]))
    rows = {}
    for step in reversed(steps) if reverse else steps:
        results = run_nested(body, [*current, *(x[step] for x in xs), *invariant])
        current, rows[step] = tuple(results[:carried]), results[carried:]
    stacked = [
        torch.stack([rows[step][position] for step in steps])
        if steps
        else torch.empty((0, *map(size_in_call, y.shape)), dtype=y.dtype)
        for position, y in enumerate(body.outputs[carried:])
    ]
    return [*current, *stacked]
