"""Finds the floats whose last bit matters: those that are rounded later, or returned."""

from collections import deque

from lowerdeck.ir import Node, Trait, Value, ops
from lowerdeck.ir.ops.aten_call import aten_name

_MOST_NODES = 128
"""How many of the nodes that follow a value are searched, the nearest first."""
_DISCONTINUOUS = (
    ops.floor, ops.ceil, ops.round, ops.floor_div, ops.remainder,
    ops.equal, ops.not_equal, ops.less, ops.less_equal,
)  # fmt: skip
_PASS_ERROR_ON = Trait.ELEMENTWISE | Trait.MOVEMENT | Trait.REDUCTION


def is_rounded(value: Value) -> bool:
    """Return whether a value, or arithmetic on it, is rounded, compared or cast to an integer.

    An error in its last bit can then change a result by a whole step. The search ends at layers,
    whose own rounding errors are larger.
    """
    pending, seen = deque(value.users), set(value.users)
    for _ in range(_MOST_NODES):
        if not pending:
            break
        node = pending.popleft()
        if _is_discontinuous(node):
            return True
        if node.op.traits & _PASS_ERROR_ON or node.op in (ops.cumsum, ops.max_pool, ops.aten):
            fresh = [user for user in node.output.users if user not in seen]
            seen.update(fresh)
            pending += fresh if node.output.dtype.is_floating_point else ()
    return False


def is_returned(value: Value) -> bool:
    """Return whether the graph returns a value's elements unchanged, for the caller to round.

    While the legalizer tries a decomposition, its results count as returned.
    """
    pending, seen = [value], {value}
    while pending:
        for user in pending.pop().users:
            if not user.outputs:
                return True
            keeps_elements = Trait.MOVEMENT in user.op.traits or user.op is ops.cast
            if keeps_elements and user.output not in seen:
                seen.add(user.output)
                pending.append(user.output)
    return False


def must_be_exact(value: Value) -> bool:
    """Return whether a value, such as a root, must be exact wherever a float can hold it."""
    return is_returned(value) or is_rounded(value)


def _is_discontinuous(node: Node) -> bool:
    if node.op is ops.aten:
        return aten_name(node.attrs.overload) in ("fmod", "sign")
    return node.op in _DISCONTINUOUS or (
        node.op is ops.cast and not node.output.dtype.is_floating_point
    )
