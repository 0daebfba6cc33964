"""Keeps the empty tensors of a selection that found nothing away from delegates and kernels.

XNNPACK fails on an empty matrix product or softmax and infers wrong shapes for an empty batch of
images, and some of the runtime's kernels abort. Such a step has nothing to compute, so the file
jumps over it, and fills its results instead. That also makes an expert without tokens free.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch

from lowerdeck.backend import Region, Step
from lowerdeck.ir import Dim, Expr, Node, Trait, Value, dims, ops
from lowerdeck.pte.emitter import KernelEmitter
from lowerdeck.pte.plan import Label

_FILLED_FROM_NOTHING = (ops.sum, ops.mean, ops.amax, ops.amin, ops.matmul, ops.pad)
"""Operators whose result, if an operand is empty, is one number repeated."""


def _may_be_zero(values: Iterable[Value]) -> frozenset[Dim]:
    """Return the sizes from data that make one of the tensors empty when they are zero."""
    sizes = (size for x in values if x.type.depends_on_data for size in x.shape)
    factors = (factor for size in sizes for factor in _factors(size))
    return frozenset(
        each for each in factors if dims.depends_on_data(each) and dims.lower(each) < 1
    )


def _factors(size: Dim) -> list[Dim]:
    """Return the factors of a size, so that `4 * n` is tested as `n` is."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        return [dims.of(atom) for atom in size.terms[0][0]]
    return [size]


def _needs_nonzero(node: Node) -> frozenset[Dim]:
    """Return the sizes that must all be positive for a node to have anything to compute."""
    if node.op in _FILLED_FROM_NOTHING:
        return _may_be_zero((*node.inputs, *node.outputs))
    return frozenset.intersection(*(_may_be_zero([y]) for y in node.outputs))


def split_by_emptiness(step: Step) -> list[Step]:
    """Split a region into as few as possible whose nodes are all skipped by the same sizes."""
    if not isinstance(step, Region) or not any(map(_needs_nonzero, step.nodes)):
        return [step]
    groups: list[list[Node]] = []
    keys: list[object] = []
    group_of: dict[Node | None, int] = {}
    for node in step.nodes:
        sizes = _needs_nonzero(node)
        # A result that is filled, and not empty, must leave its region before anything reads it.
        key = sizes if sizes == _may_be_zero(node.outputs) else node
        earliest = max((group_of.get(x.producer, 0) for x in node.inputs), default=0)
        if key not in keys[earliest:]:
            groups.append([])
            keys.append(key)
        group_of[node] = keys.index(key, earliest)
        groups[group_of[node]].append(node)
    return [Region.around(nodes) for nodes in groups]


@contextlib.contextmanager
def skipped_when_empty(out: KernelEmitter, step: Step) -> Iterator[None]:
    """Make the calls that are emitted for a step run only if the step has something to compute."""
    node = step.nodes[0] if isinstance(step, Region) else step
    sizes = _needs_nonzero(node)
    # A reshape's view must be resized in any case, and elementwise kernels take empty tensors.
    is_harmless = step is node and (node.op is ops.reshape or Trait.ELEMENTWISE in node.op.traits)
    if not sizes or is_harmless:
        yield
        return
    plan, if_empty, end = out.plan, Label(), Label()
    for size in sorted(sizes, key=str):
        plan.jump(if_empty, unless=plan.compare("ge", plan.size(size), plan.literal(1)))
    with plan.block():
        yield
    plan.jump(end)
    plan.place(if_empty)
    with plan.block():
        for result in step.outputs:
            out.fill(result, _stored(result, _result_of_nothing(node)))
    plan.place(end)


def _result_of_nothing(node: Node) -> float:
    """Return the number that fills a node's result if an operand is empty."""
    if node.op in (ops.amax, ops.amin):
        return ops.identity_of_extreme(node.output.type.real.dtype, node.op is ops.amax)
    if node.op is ops.pad:
        return node.attrs.value  # type: ignore[no-any-return]
    return math.nan if node.op is ops.mean else 0


def _stored(result: Value, number: float) -> float:
    """Return a number as a result stores it. A result that is empty only takes its shape."""
    if result.quant and result.quant.is_per_tensor:
        return result.quant.quantize(torch.tensor(float(number))).item()
    if result.dtype.is_floating_point or math.isfinite(number):
        return number
    return 0
