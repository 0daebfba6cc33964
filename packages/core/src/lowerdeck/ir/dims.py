"""Sizes: an `int`, or a bounded expression over the symbols of a model's dynamic axes.

An `Expr` is a polynomial in atoms (symbols, floor divisions, minima and maxima), kept in a normal
form so that equal sizes nearly always compare equal.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

__all__ = [
    "Call",
    "Symbol",
    "as_linear",
    "depends_on_data",
    "evaluate",
    "lower",
    "of",
    "product",
    "symbols",
    "upper",
]

UNBOUNDED = 2**31 - 1
"""The bound given to a size that has none. It is the largest size that runtimes can store."""


@dataclass(frozen=True)
class Symbol:
    """An unknown size between two inclusive bounds."""

    name: str
    low: int
    high: int
    from_data: bool = False
    """True if a tensor's values decide the size, so that it cannot be read from an input's shape.
    """

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call:
    """A floor division, minimum or maximum of two sizes, which a polynomial cannot express."""

    function: Literal["floordiv", "min", "max"]
    left: Dim
    right: Dim

    def __str__(self) -> str:
        if self.function == "floordiv":
            return f"(({self.left}) // ({self.right}))"
        return f"{self.function}({self.left}, {self.right})"


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, repr=False)
class Expr:
    """A size that is known only at run time: a sum of coefficients times products of atoms."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Dim) -> Dim:
        return _polynomial([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _polynomial(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __repr__(self) -> str:
        parts = []
        for monomial, coefficient in self.terms:
            factors = [str(atom) for atom in monomial]
            if coefficient != 1 or not factors:
                factors.insert(0, str(coefficient))
            parts.append("*".join(factors))
        return " + ".join(parts).replace("+ -", "- ")


Dim: TypeAlias = int | Expr
"""The size of one axis: an `int`, or an `Expr` if it is dynamic."""
Shape: TypeAlias = tuple[Dim, ...]
"""The sizes of a tensor's axes."""
Bindings: TypeAlias = Mapping[Symbol, int]


def of(atom: Atom) -> Expr:
    """Return the size that consists of one symbol or call."""
    return Expr((((atom,), 1),))


def product(sizes: Iterable[Dim]) -> Dim:
    """Return the product of sizes, which is 1 if there are none."""
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def bounds(size: Dim) -> tuple[int, int]:
    """Return inclusive lower and upper bounds on a size. They need not be tight."""
    if isinstance(size, int):
        return size, size
    low = high = 0
    for monomial, coefficient in size.terms:
        span = [coefficient]
        for atom in monomial:
            corners = [a * b for a in span for b in _atom_bounds(atom)]
            span = [min(corners), max(corners)]
        low, high = low + span[0], high + span[-1]
    return low, high


def lower(size: Dim) -> int:
    """Return a lower bound on a size."""
    return bounds(size)[0]


def upper(size: Dim) -> int:
    """Return an upper bound on a size."""
    return bounds(size)[1]


def minimum(left: Dim, right: Dim) -> Dim:
    """Return the lesser of two sizes, as an expression if their bounds do not decide it."""
    low, high = bounds(left - right)
    if high <= 0 or low >= 0:
        return left if high <= 0 else right
    return of(Call("min", *sorted((left, right), key=str)))


def maximum(left: Dim, right: Dim) -> Dim:
    """Return the greater of two sizes, as an expression if their bounds do not decide it."""
    low, high = bounds(left - right)
    if high <= 0 or low >= 0:
        return right if high <= 0 else left
    return of(Call("max", *sorted((left, right), key=str)))


def may_equal(left: Dim, right: Dim) -> bool:
    """Return whether two sizes can be equal. False means that they are proved to differ."""
    if left == right:
        return True
    low, high = bounds(left - right)
    return low <= 0 <= high


def evaluate(size: Dim, bindings: Bindings) -> int:
    """Return the value of a size, given the value of each symbol."""
    if isinstance(size, int):
        return size
    return sum(
        coefficient * math.prod(_evaluate_atom(atom, bindings) for atom in monomial)
        for monomial, coefficient in size.terms
    )


def symbols(size: Dim) -> Iterator[Symbol]:
    """Yield each symbol that occurs in a size, once for each occurrence."""
    for monomial, _ in _terms(size):
        for atom in monomial:
            if isinstance(atom, Symbol):
                yield atom
            else:
                yield from symbols(atom.left)
                yield from symbols(atom.right)


def depends_on_data(size: Dim) -> bool:
    """Return whether a tensor's values decide a size, and not only the model's input shapes."""
    return any(symbol.from_data for symbol in symbols(size))


def substitute(size: Dim, replacements: Mapping[Symbol, Dim]) -> Dim:
    """Return a size with some of its symbols replaced by other sizes."""

    def replaced(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return replacements.get(atom, of(atom))
        left, right = substitute(atom.left, replacements), substitute(atom.right, replacements)
        if atom.function == "floordiv":
            return left // right
        return minimum(left, right) if atom.function == "min" else maximum(left, right)

    return sum(
        coefficient * product(map(replaced, monomial)) for monomial, coefficient in _terms(size)
    )


def as_symbol(size: Dim) -> Symbol | None:
    """Return the symbol that a size consists of, or None if it is anything else."""
    linear = as_linear(size)
    return linear[0] if linear and linear[1:] == (1, 0) else None


def as_linear(size: Dim) -> tuple[Symbol, int, int] | None:
    """Return (symbol, scale, offset) if a size is `scale * symbol + offset`, and else None."""
    terms = dict(_terms(size))
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((Symbol() as symbol,), scale)]:
            return symbol, scale, offset
    return None


def _terms(size: Dim) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Expr) else (((), size),)


def _polynomial(terms: Iterable[tuple[Monomial, int]]) -> Dim:
    merged: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        merged[monomial] = merged.get(monomial, 0) + coefficient
    kept = [(monomial, coefficient) for monomial, coefficient in merged.items() if coefficient]
    if not any(monomial for monomial, _ in kept):
        return merged.get((), 0)
    kept.sort(key=lambda term: (-len(term[0]), [str(atom) for atom in term[0]]))
    return Expr(tuple(kept))


def _floordiv(numerator: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        quotient = _exact_quotient(numerator, divisor)
        return of(Call("floordiv", numerator, divisor)) if quotient is None else quotient
    if divisor < 0:
        return _floordiv(-numerator, -divisor)
    whole = _polynomial((monomial, c // divisor) for monomial, c in _terms(numerator))
    rest = _polynomial((monomial, c % divisor) for monomial, c in _terms(numerator))
    if isinstance(rest, int):
        return whole
    common = math.gcd(divisor, *(c for monomial, c in rest.terms if monomial))
    if common > 1:
        return whole + (rest // common) // (divisor // common)
    # A chain of strided layers nests divisions: (x // a + k) // b is (x + k * a) // (a * b).
    terms = dict(rest.terms)
    offset = terms.pop((), 0)
    match list(terms.items()):
        case [((Call("floordiv", inner, int() as inner_divisor),), 1)]:
            return whole + (inner + offset * inner_divisor) // (inner_divisor * divisor)
    return whole + of(Call("floordiv", rest, divisor))


def _exact_quotient(numerator: Dim, divisor: Expr) -> Dim | None:
    """Divide polynomials by long division, and return None if that leaves a remainder."""
    lead, lead_coefficient = divisor.terms[0]
    quotient: Dim = 0
    for _ in _terms(numerator):
        monomial, coefficient = _terms(numerator)[0]
        factors = list(monomial)
        for atom in lead:
            if atom not in factors:
                return None
            factors.remove(atom)
        step = _polynomial([(tuple(factors), coefficient // lead_coefficient)])
        quotient, numerator = quotient + step, numerator - step * divisor
        if numerator == 0:
            return quotient
    return None


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.low, atom.high
    left, right = bounds(atom.left), bounds(atom.right)
    if atom.function == "floordiv":
        corners = [a // max(b, 1) for a in left for b in right]
        return min(corners), max(corners)
    pick = min if atom.function == "min" else max
    return pick(left[0], right[0]), pick(left[1], right[1])


def _evaluate_atom(atom: Atom, bindings: Bindings) -> int:
    if isinstance(atom, Symbol):
        return bindings[atom]
    left, right = evaluate(atom.left, bindings), evaluate(atom.right, bindings)
    if atom.function == "floordiv":
        return left // right
    return min(left, right) if atom.function == "min" else max(left, right)
