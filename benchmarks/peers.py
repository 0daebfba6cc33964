"""Loads files on the runtimes that compete with ExecuTorch's. Each computes in float32."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from benchmarks.latency import Binder


def onnx_session(path: Path, threads: int, profile_to: Path | None = None) -> Any:
    """Load an ONNX file on ONNX Runtime, with its default optimizations and without telemetry."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if profile_to:
        options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
    return onnxruntime.InferenceSession(path, options)


def bind_onnx(session: Any, inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
    feeds = {port.name: x.numpy() for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return functools.partial(session.run, None, feeds)


def load_onnx_runtime(path: Path, threads: int) -> Binder:
    return functools.partial(bind_onnx, onnx_session(path, threads))


def openvino_request(path: Path, threads: int, profiles: bool = False) -> Any:
    """Compile an ONNX file with OpenVINO for this processor, and return a request to run it."""
    # Importing OpenVINO reports the import to its makers, unless this package is missing.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino  # type: ignore[import-untyped]

    settings = {
        # On a processor with AMX, it would otherwise choose bfloat16.
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        # Pinning would also bind the other runtimes, which share the calling thread.
        "ENABLE_CPU_PINNING": False,
        "PERF_COUNT": profiles,
    }
    return openvino.Core().compile_model(path, "CPU", settings).create_infer_request()


def bind_openvino(request: Any, inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
    # The inputs are set once, since converting them in Python takes as long as a small model.
    for index, x in enumerate(inputs):
        request.get_input_tensor(index).data[...] = x.numpy()
    return lambda: request.infer(share_outputs=True).to_tuple()


def load_openvino(path: Path, threads: int) -> Binder:
    return functools.partial(bind_openvino, openvino_request(path, threads))


def load_litert(path: Path, threads: int) -> Binder:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def bind(inputs: Sequence[Tensor]) -> Callable[[], Sequence[Any]]:
        # litert-torch's files take int32 where the model takes int64.
        ports = zip(interpreter.get_input_details(), inputs, strict=True)
        feeds = {port["index"]: x.numpy().astype(port["dtype"]) for port, x in ports}

        def call() -> Sequence[Any]:
            for index, x in feeds.items():
                interpreter.set_tensor(index, x)
            interpreter.invoke()
            return list(map(interpreter.get_tensor, outputs))

        return call

    return bind
