"""Portable C kernels, with their lowerings, for what a target's own library or device cannot run.

A model's folder gets only the functions that it calls: see `Sources`.
"""

from lowerdeck.c_folder.kernels.axes import Sizes, broadcast_parts, reduction_runs, strides_of
from lowerdeck.c_folder.kernels.calls import call_flat, call_typed_binary, fitted_pointers
from lowerdeck.c_folder.kernels.elementwise import clamp_limits
from lowerdeck.c_folder.kernels.layers import call_pool, image_pointers, window_geometry
from lowerdeck.c_folder.kernels.operators import c_function, quantize_by_reciprocal
from lowerdeck.c_folder.kernels.sources import Sources
from lowerdeck.c_folder.kernels.tables import (
    ALL_DECOMPOSITIONS,
    ALL_KERNELS,
    SUPPLEMENT_DECOMPOSITIONS,
    SUPPLEMENTS,
)

__all__ = [
    "ALL_DECOMPOSITIONS",
    "ALL_KERNELS",
    "SUPPLEMENTS",
    "SUPPLEMENT_DECOMPOSITIONS",
    "Sizes",
    "Sources",
    "broadcast_parts",
    "c_function",
    "call_flat",
    "call_pool",
    "call_typed_binary",
    "clamp_limits",
    "fitted_pointers",
    "image_pointers",
    "quantize_by_reciprocal",
    "reduction_runs",
    "strides_of",
    "window_geometry",
]
