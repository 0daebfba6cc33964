"""How large a model may be. Each limit is far above real models, and is checked early."""

OPERATORS = 200_000
"""In the exported graph."""
TENSOR_ELEMENTS = 2**31 - 1
"""Runtimes keep sizes in 32 bits."""
UNROLLED_STEPS = 8192
"""Of all recurrent layers together, on a target that has no loops."""
LOOP_STEPS = 100_000
"""Of one recurrent layer, where each step is one call in the file."""
FLATBUFFER_BYTES = 2**31 - 1
"""Its offsets have 32 bits, some of them signed."""
