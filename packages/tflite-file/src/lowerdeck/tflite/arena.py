"""Computes the arena that TensorFlow Lite Micro needs for a model, without loading the runtime.

The runtime plans the tensors at the arena's start, and keeps its own records at the end. The sizes
of those records are the ones of its reference kernels with 64-bit pointers, which are no smaller
than with 32-bit ones.
"""

import itertools
from collections.abc import Iterator

import torch

from lowerdeck.backend import Buffer, align, plan_arena
from lowerdeck.tflite.model import Model, Operator, Tensor

ALIGNMENT = 16

_INT_BYTES = 4
_POINTER_BYTES = 8
_INTERPRETER_BYTES = 528
"""The allocators and the planner, with room to align the arena's two ends."""
_SUBGRAPH_BYTES = 32
_TENSOR_BYTES = 24
_OPERATOR_BYTES = 64
_FULL_TENSOR_BYTES = 64
"""A tensor with its quantization, as the runtime keeps it for each input and output."""
_QUANTIZATION_BYTES = 24
_VARIABLE_BYTES = 40
_SOFTMAX_TABLE_BYTES = 1040

# The runtime also needs room while it prepares the kernels and while it plans.
_SCRATCH_REQUEST_BYTES, _SPARE_SCRATCH_REQUESTS = 16, 12
_LIFETIME_BYTES = 32
_PLANNED_BUFFER_BYTES = 40

# The bytes of each kernel's parsed options, and those of the data that it prepares.
_KERNEL_BYTES = {
    "ABS": (0, 32),
    "ADD": (8, 64),
    "ARG_MAX": (4, 0),
    "ARG_MIN": (4, 0),
    "ASSIGN_VARIABLE": (0, 16),
    "AVERAGE_POOL_2D": (40, 32),
    "BATCH_MATMUL": (3, 32),
    "CALL_ONCE": (4, 16),
    "CAST": (8, 0),
    "CONCATENATION": (8, 80),
    "CONV_2D": (28, 80),
    "CUMSUM": (2, 0),
    "DEPTHWISE_CONV_2D": (28, 80),
    "DEQUANTIZE": (0, 32),
    "DIV": (4, 32),
    "ELU": (0, 256),
    "EMBEDDING_LOOKUP": (0, 16),
    "EQUAL": (0, 32),
    "FULLY_CONNECTED": (48, 64),
    "GATHER": (8, 0),
    "HARD_SWISH": (0, 32),
    "IF": (8, 16),
    "LEAKY_RELU": (4, 32),
    "LESS": (0, 32),
    "LESS_EQUAL": (0, 32),
    "LOGISTIC": (0, 16),
    "MAX_POOL_2D": (40, 32),
    "MEAN": (1, 48),
    "MUL": (4, 48),
    "NOT_EQUAL": (0, 32),
    "PAD": (0, 64),
    "PADV2": (0, 64),
    "PRELU": (0, 32),
    "QUANTIZE": (0, 32),
    "REDUCE_ALL": (1, 48),
    "REDUCE_MAX": (1, 48),
    "REDUCE_MIN": (1, 48),
    "RELU": (0, 32),
    "RELU6": (0, 16),
    "RESHAPE": (36, 0),
    "RESIZE_BILINEAR": (2, 0),
    "RSQRT": (0, 32),
    "SELECT_V2": (0, 16),
    "SOFTMAX": (4, 80),
    "STRIDED_SLICE": (24, 96),
    "SUB": (8, 64),
    "SUM": (1, 48),
    "TANH": (0, 16),
    "TRANSPOSE_CONV": (20, 96),
    "VAR_HANDLE": (16, 16),
    "WHILE": (8, 16),
}
_OPTIONS_WITH_POINTERS = ("FULLY_CONNECTED", "VAR_HANDLE")
_CUSTOM_KERNEL_BYTES = 64
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_ALL", "REDUCE_MAX", "REDUCE_MIN")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_RESOLVER_NAMES = {
    "BATCH_MATMUL": "BatchMatMul",
    "CUMSUM": "CumSum",
    "PADV2": "PadV2",
    "ethos-u": "EthosU",
}


def tensor_lifetimes(model: Model) -> dict[Tensor, Buffer]:
    """Return a buffer for each tensor that lies in the arena, with the steps in which it is live.

    The order is that of the file. The steps of a subgraph count within the operator that calls it.
    """
    return _Lifetimes(model).of_tensors


def arena_bytes(model: Model) -> int:
    """Return the size of the arena in which TensorFlow Lite Micro can load and run a model.

    Tensors that have an `offset` lie there.
    """
    lifetimes = _Lifetimes(model)
    tensors = sum(len(each.tensors()) for each in model.subgraphs)
    scratch, planned = len(lifetimes.scratch), len(lifetimes.of_tensors) + len(lifetimes.scratch)
    requests = _SCRATCH_REQUEST_BYTES * (scratch + _SPARE_SCRATCH_REQUESTS)
    to_prepare = max(map(_bytes_to_prepare, model.operators()), default=0)
    to_plan = (
        align(_POINTER_BYTES * len(model.subgraphs), ALIGNMENT)
        + _LIFETIME_BYTES * (tensors + scratch)
        + _PLANNED_BUFFER_BYTES * planned
    )
    to_run = _planned_bytes(lifetimes) + _port_bytes(model)
    records = _record_bytes(model) + _TENSOR_BYTES * tensors + _POINTER_BYTES * scratch
    return align(records + max(requests + max(to_prepare, to_plan), to_run), ALIGNMENT)


def setup_code(model: Model, size: int, alignment: int = ALIGNMENT) -> list[str]:
    """Return the C++ that registers a model's operators, and declares an arena of `size` bytes."""
    names = [*model.builtin_calls(), *model.custom_calls()]
    lines = [
        f"static tflite::MicroMutableOpResolver<{max(len(names), 1)}> resolver;",
        *(f"resolver.Add{_resolver_name(name)}();" for name in names),
        f"alignas({alignment}) static uint8_t arena[{size}];",
    ]
    if count := len(model.variables()):
        lines += [
            "auto* allocator = tflite::MicroAllocator::Create(arena, sizeof arena);",
            f"auto* variables = tflite::MicroResourceVariables::Create(allocator, {count});",
        ]
    return lines


def _resolver_name(operator: str) -> str:
    return _RESOLVER_NAMES.get(operator) or operator.title().replace("_", "")


class _Lifetimes:
    """The buffers that the runtime plans: those of tensors, and the kernels' scratch buffers."""

    def __init__(self, model: Model) -> None:
        self._model, self._step = model, 0
        self._spans: dict[Tensor, tuple[int, int]] = {}
        self.scratch: list[Buffer] = []
        for position in model.signatures.values() or [0]:
            self._walk(position)
        self.of_tensors = {
            x: Buffer(align(x.type.max_bytes, ALIGNMENT), *self._spans[x], offset=x.offset or 0)
            for subgraph in model.subgraphs
            for x in subgraph.tensors()
            if x.data is None and not x.is_handle and x.type.max_bytes and x in self._spans
        }

    def _walk(self, position: int) -> None:
        subgraph = self._model.subgraphs[position]
        self._use(*subgraph.inputs)
        for operator in subgraph.operators:
            self._step += 1
            first = self._step
            self._use(*operator.outputs)
            for called in operator.called_subgraphs:
                self._step += 1
                self._walk(called)
            self._use(*operator.inputs, *operator.outputs)
            sizes = _scratch_sizes(operator)
            self.scratch += [Buffer(align(size, ALIGNMENT), first, self._step) for size in sizes]
        self._use(*subgraph.outputs)

    def _use(self, *tensors: Tensor | None) -> None:
        for x in filter(None, tensors):
            first, _ = self._spans.get(x, (self._step, self._step))
            self._spans[x] = first, self._step


def _planned_bytes(lifetimes: _Lifetimes) -> int:
    placed = [each for x, each in lifetimes.of_tensors.items() if x.offset is not None]
    free = [each for x, each in lifetimes.of_tensors.items() if x.offset is None]
    # The runtime plans as `plan_arena` does, but takes buffers of equal size in reverse order.
    # Here the free buffers lie above the placed ones, although the runtime may find gaps for them.
    top = max((each.offset + each.size for each in placed), default=0)
    return top + plan_arena(reversed([*free, *lifetimes.scratch]), ALIGNMENT)


def _operand(operator: Operator, position: int) -> Tensor:
    tensor = operator.inputs[position]
    assert tensor
    return tensor


def _scratch_sizes(operator: Operator) -> Iterator[int]:
    """Yield the size of each buffer that a kernel needs only while it runs."""
    if operator.custom_options is not None:
        # An accelerator's driver gets the address and the size of each operand.
        yield from [_POINTER_BYTES * (len(operator.inputs) + len(operator.outputs))] * 2
    elif operator.name in _REDUCTIONS:
        x, result = _operand(operator, 0).type, operator.outputs[0].type
        if x.quant and operator.name in ("MEAN", "SUM"):
            yield _INT_BYTES * result.max_elements
        yield from (_INT_BYTES * x.rank, _operand(operator, 1).type.max_bytes)
    elif operator.name == "TRANSPOSE_CONV" and (result := operator.outputs[0].type).quant:
        # The sums of int8 data have 32 bits, and those of int16 data 64.
        yield 4 * result.max_bytes


def _has_channel_scales(layer: Operator) -> bool:
    quant = _operand(layer, 1).type.quant
    return bool(quant and len(quant.scales) > 1)


def _prepared_sizes(operator: Operator) -> Iterator[int]:
    """Yield the sizes of the tables that a kernel prepares, which depend on its operands."""
    if not operator.outputs:
        return
    name, result = operator.name, operator.outputs[0].type
    if name in _CONVOLUTIONS or (name == "FULLY_CONNECTED" and _has_channel_scales(operator)):
        # Each channel has a multiplier and a shift.
        yield from [_INT_BYTES * result.max_shape[-1]] * 2
    if name in ("BATCH_MATMUL", "EMBEDDING_LOOKUP", "GATHER"):
        yield _INT_BYTES * (1 + result.rank)
    if name == "BATCH_MATMUL" and result.quant:
        yield 7 * _INT_BYTES
    if name == "SOFTMAX" and _operand(operator, 0).type.dtype == torch.int16:
        yield from [_SOFTMAX_TABLE_BYTES] * 2


def _record_bytes(model: Model) -> int:
    """Return the bytes that the runtime keeps for itself, for the kernels and for variables."""
    total = _INTERPRETER_BYTES + _SUBGRAPH_BYTES * len(model.subgraphs)
    all_options = 0
    for operator in model.operators():
        default = 0, 0 if operator.custom_options is None else _CUSTOM_KERNEL_BYTES
        options, data = _KERNEL_BYTES.get(operator.name, default)
        all_options = align(all_options + options, _options_alignment(operator.name, options))
        total += _OPERATOR_BYTES + data
        total += sum(align(size, ALIGNMENT) for size in _prepared_sizes(operator))
    total += align(all_options, ALIGNMENT)
    if sizes := _variable_sizes(model):
        table = ALIGNMENT + align(_VARIABLE_BYTES * len(sizes), ALIGNMENT)
        total += table + sum(align(size, ALIGNMENT) for size in sizes)
    return total


def _options_alignment(name: str, size: int) -> int:
    """Return the alignment of a kernel's options. The smallest ones hold only booleans."""
    return _POINTER_BYTES if name in _OPTIONS_WITH_POINTERS else 1 if size < 4 else _INT_BYTES


def _variable_sizes(model: Model) -> list[int]:
    assignments = (each for each in model.operators() if each.name == "ASSIGN_VARIABLE")
    return list({_operand(x, 0).name: _operand(x, 1).type.max_bytes for x in assignments}.values())


def _full_tensor_bytes(tensor: Tensor) -> int:
    if not (quant := tensor.type.quant):
        return _FULL_TENSOR_BYTES
    channels = 1 if quant.axis is None else tensor.type.max_shape[quant.axis]
    zero_points = align(_INT_BYTES * (1 + channels), _POINTER_BYTES)
    return _FULL_TENSOR_BYTES + _QUANTIZATION_BYTES + zero_points


def _bytes_to_prepare(operator: Operator) -> int:
    """Return the room for a kernel's operands while it is prepared. Many unpack them twice."""
    tensors = filter(None, itertools.chain(operator.inputs, operator.outputs))
    return 2 * sum(map(_full_tensor_bytes, tensors))


def _port_bytes(model: Model) -> int:
    main = model.subgraphs[0]
    return sum(
        align(_POINTER_BYTES * len(side), ALIGNMENT)
        + sum(map(_full_tensor_bytes, side))
        + ALIGNMENT
        for side in (main.inputs, main.outputs)
    )
