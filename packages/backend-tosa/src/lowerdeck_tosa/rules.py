"""Support rules that several of TOSA's operators share."""

import torch

from lowerdeck.backend import (
    data_is,
    rank_at_most,
    shapes_are_static,
    sizes_fit_int32,
    support_rule,
)
from lowerdeck.ir import Graph, Node, Value, dtype_name, ops
from lowerdeck_tosa import schema

FLOATS = (torch.float32, torch.float16)
INT32_AND_INT64 = (torch.int32, torch.int64)
INT8_AND_INT16 = (torch.int8, torch.int16)

rank_fits = rank_at_most(schema.MAX_RANK)
floats = data_is(*FLOATS)
booleans = data_is(torch.bool)
floats_or_int32 = data_is(*FLOATS, *INT32_AND_INT64)
floats_or_int8_int16 = data_is(*FLOATS, *INT8_AND_INT16)


@support_rule
def types_exist(node: Node) -> str | None:
    """Tensors are float32, float16, boolean or integers."""
    for value in (*node.inputs, *node.outputs):
        if value.type.dtype not in schema.TYPES:
            return f"one is {dtype_name(value.dtype)}"
    return None


@support_rule
def constants_fit_int32(node: Node) -> str | None:
    """Every int64 constant fits in int32."""
    for value in node.inputs:
        if value.data is not None and value.dtype == torch.int64:
            misfits = value.data[value.data != value.data.int()]
            if len(misfits):
                return f"one holds {misfits[0]}"
    return None


@support_rule
def not_quantized(node: Node) -> str | None:
    """Quantized operators have been rewritten to integer ones."""
    quantized = [value for value in (*node.inputs, *node.outputs) if value.type.quant]
    way_out = "keep it in float with `precision`"
    return f"this one has no integer version; {way_out}" if quantized else None


GENERAL = [
    types_exist,
    not_quantized,
    constants_fit_int32,
    shapes_are_static,
    rank_fits,
    sizes_fit_int32,
]


def fill_of(put: Node) -> Value | None:
    """Return the single value that a `put` writes at several computed indices, if it has one."""
    (_, indices, values), axis = put.inputs, put.attrs.axis
    if indices.is_constant or indices.shape == (1,):
        return None
    if values.data is not None:
        first = values.data.narrow(axis, 0, 1)
        return Value.constant(first, quant=values.quant) if (values.data == first).all() else None
    repeated = values.made_by(ops.broadcast)
    return repeated.inputs[0] if repeated and repeated.inputs[0].shape[axis] == 1 else None


def io_refusals(value: Value) -> list[str]:
    """Return the messages of the general rules that a graph's input or output breaks."""
    holder = Graph()
    holder.set_results([Value(value.type.real, data=None if value.quant else value.data)])
    return [text for rule in GENERAL if (text := rule.refusal(holder.end))]
