"""Converters from ATen operators to the IR, by family. Importing a module registers its own."""

from lowerdeck.frontend.aten.converters import (  # noqa: F401
    checked,
    complex_numbers,
    convolution,
    creation,
    elementwise,
    fourier,
    frames,
    indexing,
    layers,
    norms,
    ordering,
    pooling,
    recurrent,
    reductions,
    resampling,
    shapes,
    views,
)
