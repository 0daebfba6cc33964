"""Conversions between complex tensors and their parts. `simplify` later keeps only the parts."""

from collections.abc import Callable

import torch

from lowerdeck.frontend.aliasing import View
from lowerdeck.frontend.aten.registry import CallBuilder, converts, decline_unless, views
from lowerdeck.ir import Builder, TensorType, Value

_aten = torch.ops.aten

Parts = tuple[Value, Value]


def parts_of(b: Builder, z: Value) -> Parts:
    """Return the real part and the imaginary part of a complex tensor."""
    types = [TensorType(z.dtype.to_real(), z.shape)]
    (real,), (imag,) = (
        b.call(op, z, types=types) for op in (_aten.real.default, _aten.imag.default)
    )
    return real, imag


def from_parts(b: Builder, real: Value, imag: Value) -> Value:
    types = [TensorType(real.dtype.to_complex(), real.shape)]
    return b.call(_aten.complex.default, real, imag, types=types)[0]


@converts("complex")
def complex_(b: CallBuilder, real: Value, imag: Value) -> Value:
    return from_parts(b, b.broadcast(real, b.result.shape), b.broadcast(imag, b.result.shape))


@converts("polar")
def polar(b: CallBuilder, size: Value, angle: Value) -> Value:
    return from_parts(b, b.mul(size, b.cos(angle)), b.mul(size, b.sin(angle)))


@converts("angle")
def angle(b: CallBuilder, z: Value) -> Value:
    if not z.dtype.is_complex:
        x = b.promote(z)
        return b.where(b.less(x, 0), torch.pi, b.where(b.equal(x, x), 0, x))
    real, imag = parts_of(b, z)
    return b.keep(_aten.atan2.default, imag, real)[0]


@views("real")
def real(b: CallBuilder, z: Value) -> View:
    decline_unless(z.dtype.is_complex)
    return View(
        lambda b, z: parts_of(b, z)[0], lambda b, z, new: from_parts(b, new, parts_of(b, z)[1])
    )


@views("imag")
def imag(b: CallBuilder, z: Value) -> View:
    return View(
        lambda b, z: parts_of(b, z)[1], lambda b, z, new: from_parts(b, parts_of(b, z)[0], new)
    )


def _to_pairs(b: Builder, z: Value) -> Value:
    return b.stack(parts_of(b, z), z.rank)


def _from_pairs(b: Builder, pairs: Value) -> Value:
    return from_parts(b, b.select(pairs, pairs.rank - 1, 0), b.select(pairs, pairs.rank - 1, 1))


def _conjugate(b: Builder, z: Value) -> Value:
    if not z.dtype.is_complex:
        return z
    real, imag = parts_of(b, z)
    return from_parts(b, real, b.neg(imag))


_Map = Callable[[Builder, Value], Value]


def _register_invertible(forward: _Map, back: _Map, *names: str) -> None:
    views(*names)(lambda b, x: View(forward, lambda b, parent, new: back(b, new)))


_register_invertible(_to_pairs, _from_pairs, "view_as_real")
_register_invertible(_from_pairs, _to_pairs, "view_as_complex")
_register_invertible(_conjugate, _conjugate, "conj", "_conj")
converts("conj_physical", "_conj_physical")(_conjugate)
