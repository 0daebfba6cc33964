"""Turns a PyTorch model into the IR. A plugin can add converters for its own operators."""

# Nothing else in Lowerdeck reads ATen graphs.
#
# `methods` takes what the user gave to `compile` and traces or loads each method. `sources` then
# imports the traced programs as one IR module. They use these parts:
#
# - `capture` gets an `ExportedProgram`, from a module or from a `.pt2` file.
# - `python_state` finds the state that a module keeps in Python attributes.
# - `aten` translates the operators of an exported graph.
# - `symbolic` translates dynamic sizes, `.item()` values, assertions and shape guards.
# - `aliasing` and `stored_tensors` turn views, in-place writes and buffers into pure values.
# - `small_sizes` tests whether the imported graph is also right for dynamic sizes of 0 and 1.
# - `reference` runs the model in PyTorch, for that test and for `verify`.
# - `inputs` checks a call's arguments against the inputs that the method was compiled for.
# - `pt2e` reads the scales of a model that PT2E has already quantized.
# - `integer_weights` reads the weights that torchao's `quantize_` leaves in a module.

from lowerdeck.frontend.aten.registry import CallBuilder, Converter

__all__ = ["CallBuilder", "Converter"]
