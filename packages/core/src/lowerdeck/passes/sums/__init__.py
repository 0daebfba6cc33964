"""Keeps float32 sums and means as accurate as PyTorch's.

Kernels lose accuracy in two ways. One that adds its terms one after another has an error that grows
with their number; `split_long_sums` corrects that for every target. One that multiplies by the
reciprocal of the count makes a mean of ones differ from 1; a target with such kernels applies
`avg_pool_by_sums` or `mean_by_tree` to the nodes that quantization leaves in float.
"""

from lowerdeck.passes.sums.limits import is_long_sum, is_plain_float32, needs_division
from lowerdeck.passes.sums.pools import avg_pool_by_sums, long_pool_by_sums, staged_pool_by_sums
from lowerdeck.passes.sums.splitting import split_long_sums
from lowerdeck.passes.sums.trees import mean_by_tree, with_zero_terms

__all__ = [
    "avg_pool_by_sums",
    "is_long_sum",
    "is_plain_float32",
    "long_pool_by_sums",
    "mean_by_tree",
    "needs_division",
    "split_long_sums",
    "staged_pool_by_sums",
    "with_zero_terms",
]
