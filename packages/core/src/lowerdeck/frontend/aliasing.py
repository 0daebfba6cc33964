"""Makes views and in-place writes pure.

An exported graph mutates: a write through one view shows in every other view of that memory. Each
tensor of that graph is a `Tensor` here. Only a root holds an IR value; a view is read from its
parent on demand, and a write travels up to the root, where it outdates all cached reads.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch

from lowerdeck.ir import Builder, Origin, Value, dims


@dataclass(frozen=True)
class View:
    """How a view relates to its parent."""

    read: Callable[[Builder, Value], Value]
    """From the parent's value to the view's."""
    write: Callable[[Builder, Value, Value], Value] | None = None
    """From the parent's value and the view's new one to the parent's new one.

    None where elements repeat or scatter, as in `expand` and `diagonal`.
    """


IDENTITY = View(lambda b, parent: parent, lambda b, parent, new: new)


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
        return Tensor(view.read(b, self.read(b)), fake, self, view)

    def alias(self, fake: torch.Tensor) -> Tensor:
        """The same elements, known under another fake."""
        alias = Tensor(self._value, fake, self)
        alias._writes_seen = self._writes_seen
        return alias

    def read(self, b: Builder) -> Value:
        """The tensor's value after all writes so far."""
        if self._parent and self._writes_seen != self.root.writes:
            as_first_read = Builder(b.graph, b.before, self._origin)
            self._value = self._view.read(as_first_read, self._parent.read(b))
            self._writes_seen = self.root.writes
        return self._value

    def write(self, b: Builder, new: Value) -> None:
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
        """Each step from the root down to this tensor, as a parent and the view taken of it."""
        return [*self._parent._chain(), (self._parent, self._view)] if self._parent else []

    def _scatter(self, b: Builder, new: Value) -> Value:
        """The root after a write through any view: viewing its positions shows where each lands."""
        whole = self.root._value
        positions = b.reshape(b.iota(size=dims.product(whole.shape)), whole.shape)
        for _, view in self._chain():
            positions = view.read(b, positions)
        written = b.put(b.flatten(whole), b.flatten(positions), b.flatten(new), axis=0)
        return b.reshape(written, whole.shape)
