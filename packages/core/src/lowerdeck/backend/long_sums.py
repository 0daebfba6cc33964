"""The pass `split-sums`."""

from lowerdeck.backend.legalize import legalize
from lowerdeck.backend.target import Compilation
from lowerdeck.passes.sums import split_long_sums


def split_sums(compilation: Compilation) -> None:
    """Split the long float32 sums of a legal module, and legalize the pieces.

    Only after legalization are all sums visible, and the quantized ones told from the others.
    """
    changes = [split_long_sums(graph) for graph in compilation.module.graphs]
    if any(changes):
        legalize(compilation)
