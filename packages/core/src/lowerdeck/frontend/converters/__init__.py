"""Converters from ATen operators to the IR, by family. Importing a module registers its own."""

from lowerdeck.frontend.converters import (  # noqa: F401
    convolution,
    creation,
    elementwise,
    indexing,
    layers,
    norms,
    pooling,
    recurrent,
    reductions,
    resampling,
    shapes,
    views,
)
