"""Turns views and in-place writes into pure IR operations.

In an exported graph, a write through one view shows in every other view of the same memory. Each
tensor of that graph is a `Tensor` here, and the one that owns the memory is the *root*. A view is
computed from its parent when it is read. A write is propagated up to the root, and invalidates the
cached value of every view of that root.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Origin, Shape, Value, dims


@dataclass(frozen=True)
class View:
    """How to compute a view from its parent, and how to write it back."""

    read: Callable[[Builder, Value], Value]
    """Computes the view's value from the parent's."""
    write: Callable[[Builder, Value, Value], Value] | None = None
    """Computes the parent's new value from its old one and the view's new one.

    None for a view whose elements repeat or are scattered, such as `expand` or `diagonal`.
    """


IDENTITY = View(lambda b, parent: parent, lambda b, parent, new: new)


def reshaped(shape: Shape) -> View:
    """Return the view that gives a tensor's elements another shape."""
    return View(
        lambda b, parent: b.reshape(parent, shape),
        lambda b, parent, new: b.reshape(new, parent.shape),
    )


class Tensor:
    """A tensor of the exported graph, with the fake tensor that gives its strides."""

    def __init__(
        self, value: Value, fake: torch.Tensor, parent: Tensor | None = None, view: View = IDENTITY
    ) -> None:
        self.fake = fake
        self.root: Tensor = parent.root if parent else self
        self.writes = 0
        self._parent, self._view = parent, view
        self._value, self._writes_seen = value, self.root.writes
        self._origin = value.producer.origin if value.producer else Origin()

    def viewed(self, b: Builder, view: View, fake: torch.Tensor) -> Tensor:
        """Return a view of this tensor, which sees its later writes and can write to it."""
        return Tensor(view.read(b, self.read(b)), fake, self, view)

    def alias(self, fake: torch.Tensor) -> Tensor:
        """Return a view of all of this tensor's elements that has another fake tensor."""
        alias = Tensor(self._value, fake, self)
        alias._writes_seen = self._writes_seen
        return alias

    def read(self, b: Builder) -> Value:
        """Return the tensor's value after all writes so far."""
        if self._parent and self._writes_seen != self.root.writes:
            with_original_origin = Builder(b.graph, b.before, self._origin)
            self._value = self._view.read(with_original_origin, self._parent.read(b))
            self._writes_seen = self.root.writes
        return self._value

    def write(self, b: Builder, new: Value) -> None:
        """Replace the tensor's elements, and update its root to match."""
        chain = self._chain()
        whole = new
        if all(view.write for _, view in chain):
            for parent, view in reversed(chain):
                assert view.write
                whole = view.write(b, parent.read(b), whole)
        else:
            whole = self._scatter(b, new)
        self.root._value = whole
        self.root.writes += 1
        self._value, self._writes_seen = new, self.root.writes

    def _chain(self) -> list[tuple[Tensor, View]]:
        """Return each parent from the root down to this tensor, with the view taken of it."""
        return [*self._parent._chain(), (self._parent, self._view)] if self._parent else []

    def _scatter(self, b: Builder, new: Value) -> Value:
        """Return the root's value after a write through views that have no `write`.

        Applying the views to a tensor of the root's flat indices shows where each element lands.
        """
        whole = self.root._value
        positions = b.reshape(b.iota(size=dims.product(whole.shape)), whole.shape)
        for _, view in self._chain():
            positions = view.read(b, positions)
        written = b.put(b.flatten(whole), b.flatten(positions), b.flatten(new), axis=0)
        return b.reshape(written, whole.shape)
