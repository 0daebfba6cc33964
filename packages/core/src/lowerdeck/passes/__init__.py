"""The pass manager, the rewrite driver, and the rewrites and analyses that targets share."""

import pkgutil

from lowerdeck.passes.attention_heads import split_attention_heads
from lowerdeck.passes.constants import uniform
from lowerdeck.passes.convolutions import (
    align_to_blocks,
    conv_transpose_by_phases,
    crop_or_pad,
    fold_columns_into_channels,
    grouped_conv_transpose_by_phases,
    pad_before_conv,
)
from lowerdeck.passes.decompositions.approximations import erf_by_tanh, polynomial
from lowerdeck.passes.decompositions.arithmetic import integer_pow_by_squaring
from lowerdeck.passes.decompositions.aten_calls import is_static, rewrite_call
from lowerdeck.passes.decompositions.attention import attend, mask_as_bias
from lowerdeck.passes.decompositions.control_flow import scan_by_while_loop
from lowerdeck.passes.decompositions.convolution import conv_by_matmul
from lowerdeck.passes.decompositions.elementary import ELEMENTARY_DECOMPOSITIONS
from lowerdeck.passes.decompositions.lookups import scatter_into_vector
from lowerdeck.passes.decompositions.movement import elementwise_fewer_axes, transpose_fewer_axes
from lowerdeck.passes.decompositions.recurrent import recurrence_by_unrolling
from lowerdeck.passes.decompositions.resampling import sum_weighted_taps
from lowerdeck.passes.depthwise import split_depthwise
from lowerdeck.passes.duplicates import merge_duplicates
from lowerdeck.passes.exactness import is_rounded, must_be_exact
from lowerdeck.passes.folded_lookups import into_table
from lowerdeck.passes.gates import share_sigmoids
from lowerdeck.passes.manager import Pass, Pipeline
from lowerdeck.passes.narrowing import narrow_convolutions
from lowerdeck.passes.parallel_convolutions import merge_parallel_convolutions
from lowerdeck.passes.ranges import fits, forget_ranges, may_overflow, value_range
from lowerdeck.passes.reductions import reduce_single_elements
from lowerdeck.passes.rewriting import Replacement, Rewrite, apply_rewrites, rewrite, rewrites_in
from lowerdeck.passes.simplifications.attention import unrepeated_heads
from lowerdeck.passes.simplify import simplify
from lowerdeck.passes.slicing import slice_early
from lowerdeck.passes.special_values import (
    is_globally_pooled,
    largest_magnitude,
    may_hold_nan,
    may_receive_infinity,
)
from lowerdeck.passes.sums import (
    avg_pool_by_sums,
    is_long_sum,
    is_plain_float32,
    long_pool_by_sums,
    mean_by_tree,
    needs_division,
    staged_pool_by_sums,
    with_zero_terms,
)

# Other distributions add subpackages, which an editable install leaves in folders of their own.
__path__ = pkgutil.extend_path(__path__, __name__)


__all__ = [
    "ELEMENTARY_DECOMPOSITIONS",
    "Pass",
    "Pipeline",
    "Replacement",
    "Rewrite",
    "align_to_blocks",
    "apply_rewrites",
    "attend",
    "avg_pool_by_sums",
    "conv_by_matmul",
    "conv_transpose_by_phases",
    "crop_or_pad",
    "elementwise_fewer_axes",
    "erf_by_tanh",
    "fits",
    "fold_columns_into_channels",
    "forget_ranges",
    "grouped_conv_transpose_by_phases",
    "integer_pow_by_squaring",
    "into_table",
    "is_globally_pooled",
    "is_long_sum",
    "is_plain_float32",
    "is_rounded",
    "is_static",
    "largest_magnitude",
    "long_pool_by_sums",
    "mask_as_bias",
    "may_hold_nan",
    "may_overflow",
    "may_receive_infinity",
    "mean_by_tree",
    "merge_duplicates",
    "merge_parallel_convolutions",
    "must_be_exact",
    "narrow_convolutions",
    "needs_division",
    "pad_before_conv",
    "polynomial",
    "recurrence_by_unrolling",
    "reduce_single_elements",
    "rewrite",
    "rewrite_call",
    "rewrites_in",
    "scan_by_while_loop",
    "scatter_into_vector",
    "share_sigmoids",
    "simplify",
    "slice_early",
    "split_attention_heads",
    "split_depthwise",
    "staged_pool_by_sums",
    "sum_weighted_taps",
    "transpose_fewer_axes",
    "uniform",
    "unrepeated_heads",
    "value_range",
    "with_zero_terms",
]
