"""Operators whose PyTorch kernel checks its operands, while its decomposition does not."""

from typing import Any

from lowerdeck.frontend.aten.registry import CallBuilder, Declined, converts
from lowerdeck.frontend.symbolic.assertions import require
from lowerdeck.ir import Value


@converts("one_hot")
def one_hot(b: CallBuilder, indices: Value, classes: Any) -> Value:
    count = b.result.shape[-1]
    problem = "`one_hot` got a class that is negative, or not below `num_classes`"
    require(b, b.less_equal(0, indices), problem)
    require(b, b.less(indices, count), problem)
    all_classes = b.cast(b.iota(size=count), indices.dtype)
    return b.promote(b.equal(b.unsqueeze(indices, indices.rank), all_classes))


@converts("binary_cross_entropy")
def binary_cross_entropy(b: CallBuilder, x: Value, target: Value, *options: Any) -> Value:
    """Add the kernel's checks, and then leave the arithmetic to torch's decomposition."""
    for operand in (x, target):
        is_probability = b.logical_and(b.less_equal(0, operand), b.less_equal(operand, 1))
        require(b, is_probability, "`binary_cross_entropy` got a number outside 0 to 1")
    raise Declined


@converts("_is_all_true")
def is_all_true(b: CallBuilder, x: Value) -> Value:
    # An empty tensor has no minimum, so it is padded with one true element.
    elements = b.pad_axis(b.flatten(x), 0, 0, int(0 in x.shape), True)
    return b.reshape(b.amin(elements, axes=[0]), ())


@converts("_is_any_true")
def is_any_true(b: CallBuilder, x: Value) -> Value:
    return b.logical_not(is_all_true(b, b.logical_not(x)))


@converts("_make_dep_token")
def dependency_token(b: CallBuilder, **options: Any) -> Value:
    """Return the empty tensor that functional assertions pass along to keep their order."""
    return b.full(b.result.shape, 0, b.result.dtype)
