"""Encodes one region as the payload of an XNNPACK delegate."""

import math
from typing import Any

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import LoweringTable, Region, align, flatbuffer
from lowerdeck.ir import Dim, Node, Origin, Quantization, TensorType, Value, dims, ops
from lowerdeck.pte import DataSegments
from lowerdeck_xnnpack import schema, values

_GRAPH_ALIGNMENT = 16
_NAMED = 2**64 - 1
"""The offset of a constant that is found by its key."""


def encode(region: Region, lowerings: LoweringTable, data: DataSegments) -> bytearray:
    out = emit(region, lowerings, data)
    graph = flatbuffer.write(schema.GRAPH, out.as_table(), schema.IDENTIFIER)
    start = align(schema.HEADER.size, _GRAPH_ALIGNMENT)
    header = schema.HEADER.pack(
        schema.HEADER_MAGIC, schema.HEADER.size, start, len(graph), start + len(graph), 0
    )
    return bytearray(header.ljust(start, b"\0")) + graph


def emit(region: Region, lowerings: LoweringTable, data: DataSegments) -> "GraphEmitter":
    out = GraphEmitter(region, data)
    for node in region.nodes:
        if node not in out.fused:
            out.origin = node.origin
            lowerings.emit(out, node)
    return out


def _largest(size: Dim) -> int:
    """With every symbol at its bound. Unlike each size's own bound, these agree with each other."""
    return dims.evaluate(size, {symbol: symbol.high for symbol in dims.symbols(size)})


class GraphEmitter:
    """What a lowering is given: it defines values and appends nodes."""

    def __init__(self, region: Region, data: DataSegments) -> None:
        self.fused: set[Node] = set()
        self.origin = Origin()
        self.kinds: list[tuple[str, Origin]] = []
        """Of each node so far, with the place in the model that it is for."""
        self._data = data
        self._members = set(region.nodes)
        self._nodes: list[dict[str, Any]] = []
        self._values: list[dict[str, Any]] = []
        # Entry 0 stands for "no constant".
        self._constants: list[dict[str, Any]] = [{"offset": 0, "size": 0}]
        self._ids: dict[Value, int] = {}
        self._dynamic_ids: dict[object, int] = {}
        self._inputs = [self._external(value, schema.IS_INPUT) for value in region.inputs]
        self._outputs = [self._external(value, schema.IS_OUTPUT) for value in region.outputs]

    def id(self, value: Value) -> int:
        if value not in self._ids:
            self._ids[value] = (
                self.temporary(value.type)
                if value.data is None
                else self.constant(value.data, quant=value.quant)
            )
        return self._ids[value]

    def temporary(self, type: TensorType, **fields: int) -> int:
        shape = type.shape if type.is_static else [_largest(size) for size in type.shape]
        tensor = {"rank": type.rank, "shape": shape, "external_id": schema.INTERNAL}
        tensor |= fields | {"id": len(self._values)}
        self._values.append({"value": values.describe(type, tensor, self._store)})
        return len(self._values) - 1

    def constant(
        self, data: torch.Tensor, packed_for: object = None, quant: Quantization | None = None
    ) -> int:
        """A new value for a constant. `packed_for` is whatever decides how a layer packs it.

        Each layer gets values of its own: the runtime frees a packed constant's bytes after
        loading, which would leave another user of the same value reading freed memory.
        """
        type = TensorType.of(data).quantized(quant)
        index = self._store(values.stored_form(data, quant), f"{type} {packed_for}")
        return self.temporary(type, constant=index)

    def parameters(self, layer: Node, filters: Value, packed_for: object) -> dict[str, int]:
        """A layer's input, filter and bias. Scales and zero points are packed along with them."""
        x, _, bias = layer.inputs
        assert filters.data is not None
        assert bias.data is not None
        source = self._layer_input(x, filters, packed_for)
        if filters.quant:
            packed_for = packed_for, x.quant, filters.quant.packed_scales.hex(), layer.output.quant
        return {
            "input": source,
            "filter": self.constant(filters.data, packed_for, filters.quant),
            "bias": self.constant(bias.data, packed_for, bias.quant),
        }

    def node(self, kind: str, limits: tuple[float, float] | None = None, **fields: Any) -> None:
        self.kinds.append((kind, self.origin))
        entry: dict[str, Any] = {"node": (kind, fields), "debug_handle": len(self._nodes)}
        self._nodes.append(
            entry | {"limits": {"low": limits[0], "high": limits[1]}} if limits else entry
        )

    def node_with_clamp(self, kind: str, result: Value, **fields: Any) -> None:
        """A node that computes `result`, and takes over a clamp that is the only use of it."""
        clamp = result.only_user
        if (
            clamp in self._members
            and clamp
            and clamp.op is ops.clamp
            and (limits := clamp_limits(clamp))[0] < limits[1]
        ):
            self.fused.add(clamp)
            self.node(kind, limits, **fields, output=self.id(clamp.output))
        else:
            self.node(kind, **fields, output=self.id(result))

    def as_table(self) -> dict[str, Any]:
        return {
            "version": "0",
            "nodes": self._nodes,
            "values": self._values,
            "external_count": len(self._inputs) + len(self._outputs),
            "inputs": self._inputs,
            "outputs": self._outputs,
            "constants": self._constants,
        }

    def _layer_input(self, x: Value, filters: Value, packed_for: object) -> int:
        """Only layers of one form share a dynamically quantized input.

        The runtime refits such a value to a reader. A 1x1 convolution gives it a scale for each
        pixel, say, of which any other convolution would take the first for the whole image.
        """
        if not (x.quant and x.quant.is_dynamic):
            return self.id(x)
        assert x.producer
        assert filters.quant
        form = x, packed_for, filters.shape[1:], filters.quant.width, filters.quant.block
        if form not in self._dynamic_ids:
            real, self._dynamic_ids[form] = self.id(x.producer.inputs[0]), self.temporary(x.type)
            self.node("convert", input=real, output=self._dynamic_ids[form])
        return self._dynamic_ids[form]

    def _store(self, data: torch.Tensor, use: str = "") -> int:
        # Inline constants would crash the runtime when it loads from a file.
        key = self._data.named(data, use)
        self._constants.append({"offset": _NAMED, "size": data.nbytes, "key": key})
        return len(self._constants) - 1

    def _external(self, value: Value, flags: int) -> int:
        if value.quant and value.quant.is_dynamic:
            raise UnsupportedError(
                "The model needs several delegates, and a dynamically quantized tensor would "
                "cross between two. Use a static scheme, or fewer inputs and outputs."
            )
        self._ids[value] = self.temporary(value.type, external_id=len(self._values), flags=flags)
        return self._ids[value]


def as_float32(number: float) -> float:
    """Rounded as PyTorch rounds it, which takes a number beyond the range to infinity."""
    return torch.tensor(number, dtype=torch.float64).float().item()


def clamp_limits(node: Node) -> tuple[float, float]:
    low, high = node.attrs.low, node.attrs.high
    return (
        -math.inf if low is None else as_float32(low),
        math.inf if high is None else as_float32(high),
    )
