"""Finds the results whose dynamic range is too large for 8 bits."""

from lowerdeck.ir import Node, Precision, ops

_SUMS = (ops.sum, ops.mean)
_NORMS = (ops.layer_norm, ops.rms_norm)
_RESIDUAL = (ops.add, ops.concat)
_MASKING = (ops.add, ops.where)
_MOST_STEPS_TO_SOFTMAX = 6


def needs_16_bits(node: Node) -> bool:
    """Return whether 8 bits are too few for a node's result.

    That is so for masked attention scores and for squares, whose range is large, for residual sums
    whose error a norm magnifies, and for the state that an LSTM or GRU accumulates.
    """
    if Precision.GATED in node.precision and _is_accumulated(node):
        return True
    if node.op in _RESIDUAL and _is_residual(node):
        return True
    if node.op in _SUMS:
        source = node.inputs[0].producer
        return bool(source and _is_square(source))
    if _is_square(node):
        return all(user.op in _SUMS for user in node.output.users)
    return _leads_to_masked_softmax(node)


def _is_accumulated(node: Node) -> bool:
    """Return whether a node gives a gated term of the next state, or the sum of two such terms."""
    if node.op is ops.add:
        return all(x.made_by(ops.mul) for x in node.inputs)
    return node.op in (ops.mul, ops.sub) and all(
        user.op in (ops.add, ops.mul) for user in node.output.users
    )


def _is_residual(node: Node) -> bool:
    """Return whether only norms and additions read a node, with a norm at most one step away."""
    users = node.output.users
    readers = [*users, *(n for user in users if user.op is ops.add for n in user.output.users)]
    return all(user.op in (*_NORMS, ops.add) for user in users) and any(
        reader.op in _NORMS for reader in readers
    )


def _leads_to_masked_softmax(node: Node) -> bool:
    is_masked = node.op in _MASKING
    for _ in range(_MOST_STEPS_TO_SOFTMAX):
        user = node.output.only_user
        if not user or user.op not in (*_MASKING, ops.mul, ops.reshape, ops.broadcast):
            return is_masked and user is not None and user.op is ops.softmax
        node, is_masked = user, is_masked or user.op in _MASKING
    return False


def _is_square(node: Node) -> bool:
    return node.op is ops.mul and node.inputs[0] is node.inputs[1]
