"""The two stock interpreters, behind one interface. These classes live in the worker process."""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.tflite.arena import arena_bytes
from lowerdeck.tflite.reader import read_model
from lowerdeck.tflite.runtimes import Runtime


class Interpreter(Protocol):
    """A loaded `.tflite`, which keeps its variables from one call to the next."""

    def run(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run a method's subgraph on tensors of the file's own types, and return its outputs."""


def require_installed(runtime: Runtime) -> None:
    """Raise an error that names the package to install, unless a runtime can be imported."""
    module = "tflite_micro" if runtime.is_micro else "ai_edge_litert"
    if not importlib.util.find_spec(module):
        raise LowerdeckError(
            f"Running this .tflite needs {runtime.name}, which is not installed; compiling does "
            f"not. Install `{module.replace('_', '-')}`, or the extra `lowerdeck-tflite[run]`."
        )


class LiteRtInterpreter:
    """A file in LiteRT's interpreter: with its default XNNPACK delegate, or on builtin kernels."""

    def __init__(self, path: Path, uses_xnnpack: bool = True) -> None:
        from ai_edge_litert import interpreter

        kernels = interpreter.OpResolverType
        # The interpreter would map a path into memory, and see the file change under it.
        data = path.read_bytes()
        self._model = read_model(data)
        self._interpreter = interpreter.Interpreter(
            model_content=data,
            num_threads=torch.get_num_threads(),
            experimental_op_resolver_type=(
                kernels.AUTO if uses_xnnpack else kernels.BUILTIN_WITHOUT_DEFAULT_DELEGATES
            ),
        )
        self._signatures = {
            name: self._interpreter.get_signature_runner(name) for name in self._model.signatures
        }

    def run(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run a method's subgraph on tensors of the file's own types, and return its outputs."""
        arrays = [x.contiguous().numpy() for x in inputs]
        if not self._signatures:
            return list(map(torch.as_tensor, self._run_without_signature(arrays)))
        subgraph = self._model.subgraphs[self._model.signatures[method]]
        named = {x.name: array for x, array in zip(subgraph.inputs, arrays, strict=True)}
        results = self._signatures[method](**named)
        return [torch.as_tensor(results[y.name]) for y in subgraph.outputs]

    def _run_without_signature(self, arrays: Sequence[Any]) -> list[Any]:
        interpreter = self._interpreter
        indices = [each["index"] for each in interpreter.get_input_details()]
        for index, array in zip(indices, arrays, strict=True):
            interpreter.resize_tensor_input(index, array.shape)
        interpreter.allocate_tensors()
        for index, array in zip(indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def _stock_micro(data: bytes, arena_size: int) -> Any:
    from tflite_micro.python.tflite_micro import runtime

    return runtime.Interpreter.from_bytes(data, arena_size=arena_size)


class MicroInterpreter:
    """A file in TensorFlow Lite Micro's interpreter, in an arena of the size that the report gives.

    `create` makes the runtime's interpreter from the file's bytes and the arena's size. A backend
    can replace it, to supply a custom operator.
    """

    def __init__(self, path: Path, create: Callable[[bytes, int], Any] = _stock_micro) -> None:
        data = path.read_bytes()
        model = read_model(data)
        self._output_count = len(model.subgraphs[0].outputs)
        self._interpreter = create(data, arena_bytes(model))

    def run(self, method: str, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Run the file's one method on tensors of the file's own types, and return its outputs."""
        for position, x in enumerate(inputs):
            self._interpreter.set_input(x.contiguous().numpy(), position)
        self._interpreter.invoke()
        outputs = map(self._interpreter.get_output, range(self._output_count))
        return list(map(torch.as_tensor, outputs))
