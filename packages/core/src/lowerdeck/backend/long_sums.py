"""The pass `split-sums`, which limits the rounding error of long float32 sums."""

from lowerdeck.backend.legalize import legalize
from lowerdeck.backend.target import Compilation
from lowerdeck.passes.sums import split_long_sums


def split_sums(compilation: Compilation) -> None:
    """Split the long float32 sums of a legal module, and legalize the operators that result.

    This runs after legalization, since only then are all sums visible, and the float ones distinct
    from the quantized ones.
    """
    changes = [split_long_sums(graph) for graph in compilation.module.graphs]
    if any(changes):
        legalize(compilation)
