"""Builds the XNNPACK graph of one region: its values, nodes and constants."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import LoweringTable, Region, align
from lowerdeck.ir import Dim, Node, Origin, Quantization, TensorType, Value, dims, ops, raw_bytes
from lowerdeck.pte import DataSegments
from lowerdeck_xnnpack import schema, values

_OVERREAD_BYTES = 16
_NAMED = 2**64 - 1
"""The offset that tells the runtime to find a constant by its key, among the named data."""


def emit(region: Region, lowerings: LoweringTable, data: DataSegments) -> "GraphEmitter":
    """Lower each node of a region, and return the emitter that holds the graph."""
    out = GraphEmitter(region, data)
    for node in region.nodes:
        if node not in out.fused:
            out.origin = node.origin
            lowerings.emit(out, node)
    return out


def _largest(size: Dim) -> int:
    """Evaluate a size with every symbol at its upper bound.

    The sizes of all tensors then agree with each other, which their own upper bounds may not.
    """
    return dims.evaluate(size, {symbol: symbol.high for symbol in dims.symbols(size)})


def _must_avoid_weight_cache(region: Region) -> bool:
    """Return whether the region has fp16 weights, which can crash the runtime's weight cache.

    On a processor without fp16 arithmetic, such as a Cortex-A53, XNNPACK converts them to fp32 and
    notifies the cache, through a pointer that ExecuTorch leaves uninitialized. A delegate that has
    no named constant does not use the cache.
    """
    operands = (value for node in region.nodes for value in node.inputs)
    return any(value.is_constant and value.dtype == torch.float16 for value in operands)


@dataclass(frozen=True)
class _Constant:
    value: Value
    packed_for: object


class GraphEmitter:
    """The emitter that an XNNPACK lowering receives, to define values and append nodes.

    The runtime frees the constants of a delegate once it is loaded. That is safe only for those
    that XNNPACK packs, such as filters, so any other constant becomes an extra input of the
    delegate. The node that reads a constant decides between the two, and until then the constant's
    id is provisional.
    """

    def __init__(self, region: Region, data: DataSegments) -> None:
        self.fused: set[Node] = set()
        self.origin = Origin()
        self.kinds: list[tuple[str, Origin]] = []
        """The kind of each node so far, and the operator of the model that it implements."""
        self.constant_inputs: list[Value] = []
        """The constants that each call must pass, after the region's inputs and outputs."""
        self.inline_weights = bytearray() if _must_avoid_weight_cache(region) else None
        """The packed constants, if they lie in the payload and not in the file's named data."""
        self.inline_weight_bytes = 0
        """The size of `inline_weights` without padding."""
        self._inline_offsets: dict[str, int] = {}
        self._data = data
        self._provisional: dict[int, _Constant] = {}
        self._constant_input_ids: dict[tuple[TensorType, str], int] = {}
        self._external_count = 0
        self._members = set(region.nodes)
        self._nodes: list[dict[str, Any]] = []
        self._values: list[dict[str, Any]] = []
        # Entry 0 means "no constant".
        self._constants: list[dict[str, Any]] = [{"offset": 0, "size": 0}]
        self._ids: dict[Value, int] = {}
        self._dynamic_ids: dict[object, int] = {}
        self._inputs = [self._external(value, schema.IS_INPUT) for value in region.inputs]
        self._outputs = [self._external(value, schema.IS_OUTPUT) for value in region.outputs]

    def id(self, value: Value) -> int:
        """Return the id of an IR value, and define the value on its first use."""
        if value not in self._ids:
            self._ids[value] = (
                self.temporary(value.type)
                if value.data is None
                else self.constant(value.data, quant=value.quant)
            )
        return self._ids[value]

    def temporary(self, type: TensorType, **fields: int) -> int:
        """Define a new value of a type, and return its id."""
        shape = type.shape if type.is_static else [_largest(size) for size in type.shape]
        tensor = {"rank": type.rank, "shape": shape, "external_id": schema.INTERNAL}
        tensor |= fields | {"id": len(self._values)}
        self._values.append({"value": values.describe(type, tensor, self._store)})
        return len(self._values) - 1

    def constant(
        self, data: torch.Tensor, packed_for: object = None, quant: Quantization | None = None
    ) -> int:
        """Return a constant's id. `packed_for` holds the layer's settings that affect packing."""
        id = -1 - len(self._provisional)
        self._provisional[id] = _Constant(Value.constant(data, quant=quant), packed_for)
        return id

    def parameters(
        self,
        layer: Node,
        filters: Value,
        packed_for: object,
        other_bias: torch.Tensor | None = None,
    ) -> dict[str, int]:
        """Return the ids of a layer's input, filter and bias, by the names of their fields.

        `other_bias` is stored in place of the layer's own.
        """
        x, _, bias = layer.inputs
        assert filters.data is not None
        assert bias.data is not None
        source = self._layer_input(x, filters, packed_for)
        if filters.quant:
            # Scales and zero points are packed along with the weights.
            packed_for = packed_for, x.quant, filters.quant.packed_scales.hex(), layer.output.quant
        bias_data, bias_quant = bias.data if other_bias is None else other_bias, bias.quant
        if filters.dtype == torch.float16 and layer.op is not ops.linear:
            # Releases up to 1.4.1 read a convolution's bias in the type of its filter.
            bias_data, bias_quant = bias_data.half(), filters.quant
        return {
            "input": source,
            "filter": self.constant(filters.data, packed_for, filters.quant),
            "bias": self.constant(bias_data, packed_for, bias_quant),
        }

    def node(self, kind: str, limits: tuple[float, float] | None = None, **fields: Any) -> None:
        """Append a node. `limits` clamp its result, and `schema.NODES` lists its fields."""
        fields |= self._pack_constants(kind, fields)
        for name in schema.OPERAND_FIELDS:
            if name in fields and (constant := self._provisional.get(fields[name])):
                fields[name] = self._constant_input(constant.value)
        self.kinds.append((kind, self.origin))
        entry: dict[str, Any] = {"node": (kind, fields), "debug_handle": len(self._nodes)}
        self._nodes.append(
            entry | {"limits": {"low": limits[0], "high": limits[1]}} if limits else entry
        )

    def node_with_clamp(self, kind: str, result: Value, **fields: Any) -> None:
        """Append a node that computes `result`, fused with a clamp if that is its only use."""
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
        """Return the graph as a value of `schema.GRAPH`."""
        return {
            "version": "0",
            "nodes": self._nodes,
            "values": self._values,
            "external_count": self._external_count,
            "inputs": self._inputs,
            "outputs": self._outputs,
            "constants": self._constants,
        }

    def _layer_input(self, x: Value, filters: Value, packed_for: object) -> int:
        """Return the id of a layer's input, and quantize it here if it is dynamically quantized.

        Only layers of the same kind and filter shape share such an input, since the runtime adapts
        the value to its reader. A 1x1 convolution gives it a scale for each pixel, for example, and
        any other convolution would apply the first of those to the whole image.
        """
        if not (x.quant and x.quant.is_dynamic):
            return self.id(x)
        assert x.producer
        assert filters.quant
        reader = x, packed_for, filters.shape[1:], filters.quant.width, filters.quant.block
        if reader not in self._dynamic_ids:
            floats, self._dynamic_ids[reader] = (
                self.id(x.producer.inputs[0]),
                self.temporary(x.type),
            )
            self.node("convert", input=floats, output=self._dynamic_ids[reader])
        return self._dynamic_ids[reader]

    def _pack_constants(self, kind: str, fields: dict[str, Any]) -> dict[str, int]:
        """Define the constants that a node packs, and return their ids by field name.

        The weight cache finds a layer's packed weights by the keys of its filter and bias, so the
        keys must depend on everything that affects the packing. Some runtimes recover a key from
        its constant's address, so the last constant, which is the smallest, is stored at an address
        of its own.
        """
        operands = {name: fields[name] for name in schema.PACKED_FIELDS.get(kind, ())}
        constants = {name: self._provisional[id] for name, id in operands.items() if id < 0}
        if any(0 <= id < schema.INTERNAL for id in operands.values()):
            # A layer with a computed filter or bias packs both on each call.
            return {name: self._constant_input(each.value) for name, each in constants.items()}
        layouts = [(str(each.value.type), each.packed_for) for each in constants.values()]
        use, ids = f"{kind} {fields.get('flags', 0)} {layouts}", {}
        for name, constant in constants.items():
            value = constant.value
            assert value.data is not None
            stored = values.as_stored(value.data, value.quant)
            index = self._store(stored, use, own_address=name == list(constants)[-1])
            ids[name] = self.temporary(value.type, constant=index)
        return ids

    def _constant_input(self, value: Value) -> int:
        """Return the id of the extra input through which each call passes a constant."""
        assert value.data is not None
        key = value.type, self._data.digest(value.data)
        if key not in self._constant_input_ids:
            self._constant_input_ids[key] = self._external(value, schema.IS_INPUT)
            self._inputs.append(self._constant_input_ids[key])
            self.constant_inputs.append(value)
        return self._constant_input_ids[key]

    def _store(self, data: torch.Tensor, use: str = "", own_address: bool = False) -> int:
        """Store a packed constant, and return its index in the graph's table."""
        if self.inline_weights is None:
            place = {"offset": _NAMED, "key": self._data.named(data, use, own_address)}
        else:
            if (digest := self._data.digest(data)) not in self._inline_offsets:
                self._inline_offsets[digest] = len(self.inline_weights)
                padding = align(data.nbytes + _OVERREAD_BYTES, schema.ALIGNMENT) - data.nbytes
                self.inline_weights += raw_bytes(data)
                self.inline_weights += bytes(padding)
                self.inline_weight_bytes += data.nbytes
            place = {"offset": self._inline_offsets[digest]}
        self._constants.append({**place, "size": data.nbytes})
        return len(self._constants) - 1

    def _external(self, value: Value, flags: int) -> int:
        if value.quant and value.quant.is_dynamic:
            raise UnsupportedError(
                "The model needs several delegates, and a dynamically quantized tensor would "
                "cross between two. Use a static scheme, or fewer inputs and outputs."
            )
        self._ids[value] = self.temporary(value.type, external_id=self._external_count, flags=flags)
        self._external_count += 1
        return self._ids[value]


def as_float32(number: float) -> float:
    """Round a number to float32 as PyTorch does, which gives infinity beyond the range."""
    return torch.tensor(number, dtype=torch.float64).float().item()


def clamp_limits(node: Node) -> tuple[float, float]:
    """Return a clamp's limits in float32, with infinity for a limit that it lacks."""
    low, high = node.attrs.low, node.attrs.high
    return (
        -math.inf if low is None else as_float32(low),
        math.inf if high is None else as_float32(high),
    )
