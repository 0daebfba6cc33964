"""Arithmetic on symbolic sizes agrees with Python's arithmetic on integers."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from lowerdeck.ir import Symbol, dims

ROWS, COLUMNS = Symbol("rows", 1, 20), Symbol("columns", 2, 9)
rows, columns = dims.of(ROWS), dims.of(COLUMNS)

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (dims.minimum, min),
    (dims.maximum, max),
]
leaves = st.sampled_from([ROWS, COLUMNS]) | st.integers(-4, 7)
divisors = st.sampled_from([1, 2, 3, 4, -2, COLUMNS])
divisions = st.sampled_from([(operator.floordiv,) * 2, (operator.mod,) * 2])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(OPERATIONS), inner, inner) | st.tuples(divisions, inner, divisors)
    ),
    max_leaves=7,
)


def both_ways(tree, bindings):
    """Evaluate an expression tree both as a symbolic size and as a Python integer."""
    if isinstance(tree, tuple):
        (symbolic, plain), left, right = tree[0], *(both_ways(part, bindings) for part in tree[1:])
        return symbolic(left[0], right[0]), plain(left[1], right[1])
    return (dims.of(tree), bindings[tree]) if isinstance(tree, Symbol) else (tree, tree)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(trees, st.integers(1, 20), st.integers(2, 9))
def test_normal_form_and_bounds_agree_with_python(tree, row_count, column_count):
    bindings = {ROWS: row_count, COLUMNS: column_count}
    size, expected = both_ways(tree, bindings)
    assert dims.evaluate(size, bindings) == expected
    assert dims.lower(size) <= expected <= dims.upper(size)


def test_equal_sizes_compare_equal():
    assert (rows - 1) // 2 + 1 == (rows + 1) // 2
    assert ((rows - 1) // 2) // 2 + 1 == (rows + 3) // 4
    assert (rows + 1) * columns * 6 // (rows + 1) == 6 * columns
    assert rows * columns - columns * rows == 0
    assert dims.minimum(rows, 20) == rows
