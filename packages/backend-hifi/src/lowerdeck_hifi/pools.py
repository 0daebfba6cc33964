"""The pass that keeps large float average pools accurate."""

from lowerdeck.backend import Compilation
from lowerdeck.passes import apply_rewrites, long_pool_by_sums, staged_pool_by_sums


def split_pools(compilation: Compilation) -> None:
    """Rewrite large float average pools as sums, which our own C adds pairwise, and a division."""
    for graph in compilation.module.graphs:
        apply_rewrites(graph, [staged_pool_by_sums, long_pool_by_sums])
