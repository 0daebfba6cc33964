"""What each runtime can run: its general rules, its lowerings and the decompositions it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from lowerdeck.backend import (
    Lowering,
    SupportRule,
    shapes_are_static,
    sizes_come_from_inputs,
    sizes_fit_int32,
)
from lowerdeck.ir import ops
from lowerdeck.passes import (
    ELEMENTARY_DECOMPOSITIONS,
    Rewrite,
    avg_pool_by_sums,
    elementwise_fewer_axes,
    erf_by_tanh,
    rewrites_in,
    transpose_fewer_axes,
)
from lowerdeck.tflite import rules
from lowerdeck.tflite.decompositions import shapes, types
from lowerdeck.tflite.lowerings import (
    arithmetic,
    control_flow,
    conversions,
    functions,
    layers,
    movement,
    reductions,
    windows,
)
from lowerdeck.tflite.lowerings.table import lowerings_for
from lowerdeck.tflite.runtimes import LITERT, MICRO, Runtime

_MODULES = (layers, windows, arithmetic, functions, reductions, movement, conversions, control_flow)
_TABLE_FUNCTIONS = (ops.gelu, ops.elu, ops.erf)


@dataclass(frozen=True)
class Kernels:
    """The builtin operators of one runtime, as a target or a fallback lists them."""

    rules: Sequence[SupportRule]
    lowerings: Sequence[Lowering]
    """The lowerings, whose emitter is an `Emitter`."""
    decompositions: Sequence[Rewrite]


def _after_quantization(rewrite: Rewrite) -> Rewrite:
    """Keep a function whole until quantization, since in int8 one table computes it exactly."""
    is_table = any(map(rewrite.applies_to, _TABLE_FUNCTIONS))
    return replace(rewrite, needs_floats=True) if is_table else rewrite


_DECOMPOSITIONS = [
    elementwise_fewer_axes,
    transpose_fewer_axes,
    *rewrites_in(shapes, types),
    replace(avg_pool_by_sums, needs_floats=True),
    *map(_after_quantization, (erf_by_tanh, *ELEMENTARY_DECOMPOSITIONS)),
]


def _kernels(runtime: Runtime, *own_rules: SupportRule) -> Kernels:
    general = [*own_rules, sizes_fit_int32, rules.RANK_FITS]
    rewrites = [x for x in _DECOMPOSITIONS if runtime.is_micro or x is not types.move_in_halves]
    return Kernels(general, lowerings_for(runtime, *_MODULES), rewrites)


LITERT_KERNELS = _kernels(LITERT, sizes_come_from_inputs)
"""The builtin operators that LiteRT runs, both with its XNNPACK delegate and without."""
MICRO_KERNELS = _kernels(MICRO, shapes_are_static, rules.constants_fit_int32)
"""The builtin operators that TensorFlow Lite Micro's reference kernels run."""
