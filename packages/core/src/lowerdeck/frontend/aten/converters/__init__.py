"""The converters from ATen operators to the IR, by family. Importing a module registers them."""

from lowerdeck.frontend.aten.converters import (  # noqa: F401
    complex_numbers,
    convolution,
    creation,
    elementwise,
    fake_quantize,
    fourier,
    frames,
    indexing,
    layers,
    movement,
    norms,
    operand_checks,
    pooling,
    pt2e,
    recurrent,
    reductions,
    resizing,
    selection,
    sorting,
    views,
)
