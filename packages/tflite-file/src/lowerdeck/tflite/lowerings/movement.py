"""Operators that move, select or create elements."""

from collections.abc import Sequence

import torch

from lowerdeck.backend import rank_at_most, support_rule, unit_steps
from lowerdeck.ir import Dim, Node, Quantization, TensorType, Value, dims, ops, with_size
from lowerdeck.passes import value_range
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.table import (
    FIRST_OPERAND,
    INTEGERS,
    NO_OPERANDS,
    PLAIN,
    REAL_8,
    REAL_16,
    Data,
    builtin,
)
from lowerdeck.tflite.model import Tensor
from lowerdeck.tflite.rules import RANK_FITS

_ON_LITERT = PLAIN | REAL_8
_MICRO_NUMBERS = REAL_16 | Data.INT8 | Data.INT16
_ANY = PLAIN | REAL_16 | Data.QUANTIZED_UINT8
_MOST_MICRO_PARTS = 10


@builtin(ops.reshape, litert=_ANY | Data.FLOAT16, micro=_ANY, exempt_from=[RANK_FITS])
def reshape(out: Emitter, node: Node) -> None:
    out.bind(node.output, out.reshape(out.tensor(node.inputs[0]), node.output.shape))


@builtin(ops.transpose, litert=_ON_LITERT, micro=_MICRO_NUMBERS)
def transpose(out: Emitter, node: Node) -> None:
    out.emit("TRANSPOSE", node, [out.tensor(node.inputs[0]), out.constant(list(node.attrs.order))])


@builtin(ops.broadcast, litert=_ON_LITERT, micro=_ANY)
def broadcast(out: Emitter, node: Node) -> None:
    out.emit(
        "BROADCAST_TO", node, [out.tensor(node.inputs[0]), out.sizes.vector(node.output.shape)]
    )


_MICRO_SLICES = _MICRO_NUMBERS | INTEGERS | Data.BOOL


@builtin(ops.slice, litert=_ON_LITERT, micro=_MICRO_SLICES, rules=[unit_steps])
def slice_(out: Emitter, node: Node) -> None:
    out.bind(
        node.output, out.slice(out.tensor(node.inputs[0]), node.attrs.starts, node.attrs.sizes)
    )


@builtin(ops.slice, litert=_ON_LITERT, micro=_MICRO_SLICES, rules=[rank_at_most(4)])
def strided_slice(out: Emitter, node: Node) -> None:
    attrs = node.attrs
    axes = zip(attrs.starts, attrs.sizes, attrs.steps, strict=True)
    stops = [start + (size - 1) * step + 1 for start, size, step in axes]
    limits = map(out.sizes.vector, (attrs.starts, stops, attrs.steps))
    out.emit("STRIDED_SLICE", node, [out.tensor(node.inputs[0]), *limits])


@builtin(ops.concat, litert=_ON_LITERT & ~Data.UINT8, micro=_MICRO_SLICES)
def concat(out: Emitter, node: Node) -> None:
    parts, axis = out.operands(node), node.attrs.axis

    def joined(some: Sequence[Tensor]) -> Tensor:
        shape = with_size(node.output.shape, axis, sum(x.type.shape[axis] for x in some))
        type = node.output.type.with_shape(shape)
        return some[0] if len(some) == 1 else out.apply("CONCATENATION", some, type, axis=axis)

    while out.runtime.is_micro and len(parts) > _MOST_MICRO_PARTS:
        starts = range(0, len(parts), _MOST_MICRO_PARTS)
        parts = [joined(parts[start : start + _MOST_MICRO_PARTS]) for start in starts]
    out.bind(node.output, joined(parts))


@builtin(ops.pad, litert=REAL_8 | INTEGERS, micro=REAL_16 | INTEGERS)
def pad(out: Emitter, node: Node) -> None:
    out.bind(node.output, out.pad(out.tensor(node.inputs[0]), node.attrs.padding, node.attrs.value))


def _checked_indices(out: Emitter, node: Node, length: Dim) -> Tensor:
    """Return a node's indices, for a kernel that would not fail on those out of range."""
    indices = out.tensor(node.inputs[1])
    low, high = value_range(node.inputs[1])
    if low < 0 or high >= dims.lower(length):
        flat = out.reshape(indices, [dims.product(indices.type.shape)])
        limit = out.cast(out.sizes.of(length), flat.type.dtype)
        bounds = out.elementwise("LESS_EQUAL", 0, flat), out.elementwise("LESS", flat, limit)
        out.require(f"An index is out of range: {node.origin}", *bounds)
    return indices


@builtin(ops.take, litert=_ON_LITERT | Data.FLOAT16, data=FIRST_OPERAND)
def gather(out: Emitter, node: Node) -> None:
    out.emit("GATHER", node, axis=node.attrs.axis)


@builtin(ops.take, micro=REAL_8 | Data.INT8, data=FIRST_OPERAND)
def checked_gather(out: Emitter, node: Node) -> None:
    out.bind(node.output, _look_up(out, node, node.inputs[0]))


def _look_up(out: Emitter, node: Node, table: Value) -> Tensor:
    """Look up a node's indices in a table, on Micro. Only its kernel for rows checks them."""
    indices, axis, type = node.inputs[1], node.attrs.axis, table.type.with_shape(node.output.shape)
    if axis == 0 and table.rank >= 2 and not indices.is_constant:
        count = indices.type.max_elements
        operands = [out.reshape(out.tensor(indices), [count]), out.tensor(table)]
        rows = out.apply("EMBEDDING_LOOKUP", operands, type.with_shape((count, *table.shape[1:])))
        return out.reshape(rows, type.shape)
    operands = [out.tensor(table), _checked_indices(out, node, table.shape[axis])]
    return out.apply("GATHER", operands, type, axis=axis)


@support_rule
def constant_table(node: Node) -> str | None:
    """The table is a constant."""
    return None if node.inputs[0].is_constant else "it is computed at run time"


@builtin(
    ops.take,
    micro=Data.QUANTIZED_INT16,
    data=FIRST_OPERAND,
    rules=[constant_table, rank_at_most(4)],
    note="The high and the low bytes are looked up separately.",
)
def gather_by_bytes(out: Emitter, node: Node) -> None:
    data = node.inputs[0].data
    assert data is not None
    halves = (each.to(torch.int8) for each in (data >> 8, (data & 0xFF) - 128))
    tables = (Value.constant(each, quant=Quantization(torch.int8)) for each in halves)
    high, low = (out.cast(_look_up(out, node, table), torch.int32) for table in tables)
    apply = out.elementwise
    out.emit("CAST", node, [apply("ADD", apply("MUL", high, 256), apply("ADD", low, 128))])


@support_rule
def one_index(node: Node) -> str | None:
    """There is one index."""
    (count,) = node.inputs[1].shape
    return None if count == 1 else f"there are {count}"


@builtin(
    ops.put,
    litert=REAL_8 | INTEGERS | Data.BOOL,
    micro=_MICRO_NUMBERS | INTEGERS,
    data=slice(None, None, 2),
    rules=[one_index],
)
def put(out: Emitter, node: Node) -> None:
    (x, _, values), axis = node.inputs, node.attrs.axis

    def corner() -> Tensor:
        index = out.cast(_checked_indices(out, node, x.shape[axis]), torch.int32)
        return out.pad(index, [(axis, x.rank - 1 - axis)], 0)

    # The caches of all layers are written at one position.
    starts = out.once((node.inputs[1], x.shape[axis], axis, x.rank), corner)
    out.emit("DYNAMIC_UPDATE_SLICE", node, [out.tensor(x), out.tensor(values), starts])


@builtin(ops.iota, litert=INTEGERS, micro=INTEGERS, data=NO_OPERANDS)
def iota(out: Emitter, node: Node) -> None:
    if isinstance(size := node.attrs.size, int):
        out.bind(node.output, out.tensor(Value.constant(torch.arange(size))))
        return
    limits = [out.constant(0), out.reshape(out.sizes.of(size), ()), out.constant(1)]
    out.emit("CAST", node, [out.apply("RANGE", limits, TensorType(torch.int32, (size,)))])


@builtin(ops.size_value, litert=INTEGERS, data=NO_OPERANDS)
def size_value(out: Emitter, node: Node) -> None:
    out.emit("CAST", node, [out.reshape(out.sizes.of(node.attrs.size), ())])
