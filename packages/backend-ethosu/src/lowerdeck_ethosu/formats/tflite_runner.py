"""Runs a `.tflite` on TensorFlow Lite Micro itself, with the simulator as its `ethos-u` operator.

The runtime's Python package is built without that operator, and cannot register one written in
Python. So while an interpreter is created, the functions of another custom operator are replaced,
and the file's `ethos-u` operators go by that one's name. The arena, its offsets, the variables and
all other kernels are the runtime's own.
"""

import ctypes
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lowerdeck.tflite import MICRO, MicroInterpreter, read_model, tflite_runner, write_model
from lowerdeck_ethosu.formats.host_driver import HostDriver, Span

OPERATOR = "ethos-u"

_BORROWED_OPERATOR = "CIRCULAR_BUFFER"
_MOST_REGIONS = 8
_OK, _ERROR = 0, 1


class _Ints(ctypes.Structure):
    """The runtime's `TfLiteIntArray`, whose elements follow this header."""

    _fields_ = (("size", ctypes.c_int),)

    def values(self) -> list[int]:
        start = ctypes.addressof(self) + ctypes.sizeof(self)
        return list((ctypes.c_int * self.size).from_address(start))


class _Node(ctypes.Structure):
    """The start of the runtime's `TfLiteNode`."""

    _fields_ = (("inputs", ctypes.POINTER(_Ints)), ("outputs", ctypes.POINTER(_Ints)))


class _Tensor(ctypes.Structure):
    """The start of the runtime's `TfLiteEvalTensor`."""

    _fields_ = (("data", ctypes.c_size_t), ("shape", ctypes.POINTER(_Ints)))


_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.POINTER(_Node))
_GetTensor = ctypes.CFUNCTYPE(
    ctypes.POINTER(_Tensor), ctypes.c_void_p, ctypes.POINTER(_Node), ctypes.c_int
)
_RequestScratch = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.POINTER(ctypes.c_int)
)


class _Registration(ctypes.Structure):
    """The functions at the start of the runtime's `TFLMRegistration`."""

    _fields_ = (
        *(("init", ctypes.c_void_p), ("free", ctypes.c_void_p)),
        *(("prepare", _Kernel), ("invoke", _Kernel), ("reset", ctypes.c_void_p)),
    )


class _NpuOperator:
    """Does what the runtime's Ethos-U operator does, for one interpreter."""

    def __init__(self, runtime: ctypes.CDLL) -> None:
        tensor_of = "EPKNS0_13TfLiteContextEPKNS0_10TfLiteNodeEi"
        request = (
            "_ZN6tflite5micro39MicroContextRequestScratchBufferInArenaEPNS0_13TfLiteContextEmPi"
        )
        self._input = _GetTensor((f"_ZN6tflite5micro12GetEvalInput{tensor_of}", runtime))
        self._output = _GetTensor((f"_ZN6tflite5micro13GetEvalOutput{tensor_of}", runtime))
        self._request_scratch = _RequestScratch((request, runtime))
        self._driver = HostDriver()
        self.registration = _Registration(
            prepare=_Kernel(self._prepare), invoke=_Kernel(self._invoke)
        )

    def _prepare(self, context: int, node: Any) -> int:
        """Take the room in the arena that the real operator needs for its addresses and sizes."""
        count = node.contents.inputs.contents.size + node.contents.outputs.contents.size
        sizes = [count * ctypes.sizeof(each) for each in (ctypes.c_uint64, ctypes.c_size_t)]
        statuses = [self._request_scratch(context, size, ctypes.c_int()) for size in sizes]
        return _ERROR if any(statuses) else _OK

    def _invoke(self, context: int, node: Any) -> int:
        def spans(get: Callable[..., Any], indices: Any) -> list[Span]:
            tensors = (get(context, node, i).contents for i in range(indices.contents.size))
            return [(x.data, math.prod(x.shape.contents.values())) for x in tensors]

        commands, *regions = spans(self._input, node.contents.inputs)
        regions += spans(self._output, node.contents.outputs)
        return _OK if self._driver.invoke(commands, regions[:_MOST_REGIONS]) else _ERROR


def _create_interpreter(data: bytes, arena_size: int) -> Any:
    from tflite_micro.python.tflite_micro import _runtime, runtime

    model = read_model(data)
    for operator in model.operators():
        if operator.name == OPERATOR:
            operator.name = _BORROWED_OPERATOR
    library = ctypes.CDLL(_runtime.__file__)
    npu = _NpuOperator(library)
    register = ctypes.CFUNCTYPE(ctypes.c_void_p)
    address = register(("_ZN6tflite5micro24Register_CIRCULAR_BUFFEREv", library))()
    original = ctypes.string_at(address, size := ctypes.sizeof(_Registration))
    ctypes.memmove(address, ctypes.byref(npu.registration), size)
    try:
        # The interpreter copies each registration.
        interpreter = runtime.Interpreter.from_bytes(
            bytes(write_model(model)), arena_size=arena_size
        )
    finally:
        ctypes.memmove(address, original, size)
    # The callbacks must live as long as the interpreter.
    interpreter.npu_operator = npu
    return interpreter


def _load(path: Path) -> MicroInterpreter:
    return MicroInterpreter(path, _create_interpreter)


RUNNER = tflite_runner("ethos-u-tflite-micro", MICRO, _load, [OPERATOR])
