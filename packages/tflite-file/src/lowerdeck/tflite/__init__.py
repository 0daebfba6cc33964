"""The `.tflite` format and its builtin operators, for every backend that writes such a file."""

from lowerdeck.tflite.arena import arena_bytes, tensor_lifetimes
from lowerdeck.tflite.build import emit_module, emit_node, to_artifact
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.interpreters import Interpreter, LiteRtInterpreter, MicroInterpreter
from lowerdeck.tflite.kernels import LITERT_KERNELS, MICRO_KERNELS, Kernels
from lowerdeck.tflite.lowerings.functions import kernel_scale
from lowerdeck.tflite.model import Model, Operator, Subgraph, Tensor
from lowerdeck.tflite.reader import describe, read_model
from lowerdeck.tflite.runtimes import LITERT, MICRO, Runtime
from lowerdeck.tflite.session import tflite_runner
from lowerdeck.tflite.writer import write_model

__all__ = [
    "LITERT",
    "LITERT_KERNELS",
    "MICRO",
    "MICRO_KERNELS",
    "Emitter",
    "Interpreter",
    "Kernels",
    "LiteRtInterpreter",
    "MicroInterpreter",
    "Model",
    "Operator",
    "Runtime",
    "Subgraph",
    "Tensor",
    "arena_bytes",
    "describe",
    "emit_module",
    "emit_node",
    "kernel_scale",
    "read_model",
    "tensor_lifetimes",
    "tflite_runner",
    "to_artifact",
    "write_model",
]
