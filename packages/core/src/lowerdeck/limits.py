"""Limits on the size of a model. Each is far above real models, and is checked early."""

OPERATORS = 200_000
"""The most operators in an exported graph."""
TENSOR_ELEMENTS = 2**31 - 1
"""The most elements in one tensor. Runtimes store sizes in 32 bits."""
UNROLLED_STEPS = 8192
"""The most time steps of all recurrent layers together, on a target that has no loops."""
LOOP_STEPS = 100_000
"""The most time steps of one recurrent layer, and the most steps of a `while_loop` that the
interpreter runs before it gives up.
"""
FLATBUFFER_BYTES = 2**31 - 1
"""The largest size of a flatbuffer, whose signed offsets have 32 bits."""
