"""Builds TOSA blocks, and encodes them as a file."""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash

from lowerdeck import UnsupportedError
from lowerdeck.backend import Buffer, LoweringTable, flatbuffer, plan_arena
from lowerdeck.ir import Graph, Node, Origin, Value, raw_bytes
from lowerdeck_tosa import schema
from lowerdeck_tosa.schema import Type

_ARENA_ALIGNMENT = 16
_MERGED_CONSTANT_BYTES = 4096


@dataclass(eq=False)
class Tensor:
    """A tensor of the block with the operator that makes it. A shape operand has no type."""

    shape: tuple[int, ...]
    type: Type | None
    operator: str = ""
    operands: Sequence[Tensor] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    data: bytes | memoryview | None = None
    origin: Origin | None = None
    name: str = ""
    further_results: Sequence[Tensor] = ()
    """The other results of a branch or a loop, which have no operator and read this tensor."""

    @property
    def size(self) -> int:
        assert self.type
        width = 6 if self.type is Type.INT48 else schema.DTYPES[self.type].itemsize
        return math.prod(self.shape) * width


Operand = Value | Tensor
"""An operand of a TOSA operator: a value of the IR, or a tensor that a lowering has made."""


@dataclass(eq=False)
class Block:
    """The operators of the main graph, of a branch, or of a loop's condition or body."""

    inputs: Sequence[Tensor]
    made: Sequence[Tensor]
    outputs: Sequence[Tensor]
    name: str = "main"

    def all_blocks(self) -> Iterator[Block]:
        """Yield this block, and then those that its operators run, at any depth."""
        yield self
        for tensor in self.made:
            for nested in _blocks_of(tensor):
                yield from nested.all_blocks()


def _blocks_of(tensor: Tensor) -> list[Block]:
    return [each for each in tensor.attributes.values() if isinstance(each, Block)]


@dataclass(frozen=True)
class Encoded:
    """A TOSA file."""

    data: bytearray
    origins: Mapping[str, Origin]
    """Where in the model each computed tensor comes from, by its name in the file."""
    operator_names: Sequence[str]
    """The name of each operator's result, in the file's order."""
    arena_bytes: int
    """The memory for all tensors but constants, if operators run in order and none is fused."""
    constant_bytes: int


def element_bytes(data: torch.Tensor, type: Type) -> memoryview:
    data = data.to(schema.DTYPES[type]).contiguous()
    if type is Type.INT48:
        data = data.reshape(-1, 1).view(torch.uint8)[:, :6]
    return raw_bytes(data)


class GraphEmitter:
    """The TOSA block that lowerings write to. Operands are IR values or intermediate tensors."""

    def __init__(self) -> None:
        self._made: list[Tensor] = []
        self._tensors: dict[Value, Tensor] = {}
        self._high_words: dict[Value, Tensor] = {}
        self._shared: dict[Hashable, Tensor] = {}
        self._lowerings = LoweringTable()
        self.node: Node | None = None
        """The node that is being lowered."""

    def input(self, name: str, value: Value) -> Tensor:
        """Declare an input of the graph, and bind a value to it."""
        self._tensors[value] = Tensor(value.type.max_shape, schema.TYPES[value.dtype], name=name)
        return self._tensors[value]

    def output(self, value: Value) -> Tensor:
        """Return the tensor that the graph outputs for a value."""
        return self.tensor(value)

    def named_output(self, name: str, value: Value) -> Tensor:
        """Return the tensor for a named output. Subclasses override this to treat some by name."""
        return self.output(value)

    def high_word(self, value: Value) -> Tensor:
        """Return the upper 32 bits of an int64, by sign extension unless `bind_words` gave them."""
        if value in self._high_words:
            return self._high_words[value]
        sign = self.tensor(value)
        for name, limit in (("MINIMUM", 0), ("MAXIMUM", -1)):
            operands = sign, self.scalar(limit, Type.INT32, len(sign.shape))
            sign = self.operator(name, operands, sign.shape)
        return sign

    def bind_words(self, value: Value, low: Operand, high: Operand) -> None:
        """Bind an int64 value to two int32 tensors, which hold its low and high words."""
        self.bind(value, low)
        self._high_words[value] = self.reshape(high, value.type.max_shape)

    def bind_pairs(self, value: Value, pairs: Tensor) -> None:
        """Bind an int64 value to rows of two int32s, the low word first."""
        *rows, _ = pairs.shape
        column = (*rows, 1)
        starts = (self.shape([*[0] * len(rows), word]) for word in (0, 1))
        words = [self.operator("SLICE", [pairs, at, self.shape(column)], column) for at in starts]
        self.bind_words(value, *words)

    def pairs(self, value: Value) -> Tensor:
        """Return an int64 value as rows of two int32s, the low word first."""
        column = (value.type.max_elements, 1)
        words = [self.reshape(word, column) for word in (value, self.high_word(value))]
        return self.operator("CONCAT", words, (column[0], 2), axis=1)

    def tensor(self, operand: Operand) -> Tensor:
        """Return an operand's tensor. A constant value is added to the block on first use."""
        if isinstance(operand, Tensor):
            return operand
        if operand not in self._tensors:
            assert operand.data is not None
            self._tensors[operand] = self.constant(operand.data, schema.TYPES[operand.dtype])
        return self._tensors[operand]

    def bind(self, value: Value, operand: Operand) -> None:
        """Bind a value to a tensor, which is reshaped to the value's shape."""
        self._tensors[value] = self.reshape(operand, value.type.max_shape)

    def operator(
        self,
        name: str,
        operands: Iterable[Operand],
        shape: Iterable[int],
        type: Type | None = None,
        **attributes: Any,
    ) -> Tensor:
        """Add an operator. Its result has the first operand's type unless one is given."""
        tensors = list(map(self.tensor, operands))
        return self.add(Tensor(tuple(shape), type or tensors[0].type, name, tensors, attributes))

    def add(self, result: Tensor) -> Tensor:
        """Add the operator that a tensor describes."""
        result.origin = self.node.origin if self.node else None
        self._made.append(result)
        return result

    def result(self, node: Node, name: str, *operands: Operand, **attributes: Any) -> None:
        """Add the operator that gives a node's result."""
        shape, type = node.output.type.max_shape, schema.TYPES[node.output.dtype]
        self.bind(node.output, self.operator(name, operands, shape, type, **attributes))

    def block(self, graph: Graph, passes_on: int = 0) -> Block:
        """Lower a nested graph to a block, whose last `passes_on` inputs are further outputs."""
        nested = GraphEmitter()
        results = (*graph.outputs, *graph.inputs[len(graph.inputs) - passes_on :])
        inputs, outputs = ([("", x) for x in side] for side in (graph.inputs, results))
        return nested._lower(graph, inputs, outputs, self._lowerings)

    def run_blocks(
        self, name: str, operands: Iterable[Operand], results: Sequence[Value], **blocks: Block
    ) -> list[Tensor]:
        """Add an operator that runs blocks, and return a tensor of each type in `results`."""
        first, *others = [Tensor(y.type.max_shape, schema.TYPES[y.dtype]) for y in results]
        first.operator, first.operands = name, list(map(self.tensor, operands))
        first.attributes, first.further_results = blocks, others
        for each in others:
            each.operands = [first]
        return list(map(self.add, (first, *others)))

    def constant(self, data: torch.Tensor, type: Type) -> Tensor:
        """Add a constant. Small equal constants are stored once."""
        content, shape = element_bytes(data, type), tuple(data.shape)
        tensor = Tensor(shape, type, "CONST", data=content)
        is_small = len(content) <= _MERGED_CONSTANT_BYTES
        return self._share((shape, type, bytes(content)) if is_small else tensor, tensor)

    def scalar(self, number: float, type: Type | None, rank: int = 1) -> Tensor:
        """Add a constant of one element, such as a zero point."""
        assert type
        key = repr(number), type, rank
        if key not in self._shared:
            data = torch.tensor(number, dtype=torch.float64).reshape((1,) * rank)
            exact = data if schema.DTYPES[type].is_floating_point else data.long()
            self._shared[key] = self.constant(exact, type)
        return self._shared[key]

    def shape(self, sizes: Iterable[int]) -> Tensor:
        """Add a shape operand."""
        sizes = tuple(sizes)
        data = struct.pack(f"<{len(sizes)}q", *sizes)
        return self._share(sizes, Tensor((len(sizes),), None, "CONST_SHAPE", data=data))

    def reshape(self, operand: Operand, shape: Iterable[int]) -> Tensor:
        """Reshape an operand, merging with an earlier reshape or folding into a constant."""
        x, shape = self.tensor(operand), tuple(shape)
        if x.shape != shape and x.operator == "RESHAPE":
            x = x.operands[0]
        if x.shape == shape:
            return x
        if x.operator == "CONST":
            return self._share((x, shape), Tensor(shape, x.type, "CONST", data=x.data))
        return self.operator("RESHAPE", [x, self.shape(shape)], shape)

    def converted(self, operand: Operand, type: Type, is_unsigned: bool = False) -> Tensor:
        """Convert integers to another type, which must hold them, with a RESCALE by 1."""
        x = self.tensor(operand)
        if x.type == type:
            return x
        unit_scale = self.scalar(1 << 30, Type.INT32), self.scalar(30, Type.INT8)
        zero_points = self.scalar(0, x.type), self.scalar(0, type)
        mode = {"is_32_bit": True, "rounding": schema.SINGLE_ROUND, "input_unsigned": is_unsigned}
        return self.operator("RESCALE", [x, *unit_scale, *zero_points], x.shape, type, **mode)

    def _share(self, key: Hashable, tensor: Tensor) -> Tensor:
        if key not in self._shared:
            self._shared[key] = tensor
            self._made.append(tensor)
        return self._shared[key]

    def encode(
        self,
        nodes: Iterable[Node],
        inputs: Sequence[tuple[str, Value]],
        outputs: Sequence[tuple[str, Value]],
        lowerings: LoweringTable,
        header: bytes = b"",
    ) -> Encoded:
        """Lower the nodes and encode the block, as the function `encode` does."""
        main = self._lower(nodes, inputs, outputs, lowerings)
        _give_names(main)
        made = [tensor for block in main.all_blocks() for tensor in block.made]
        # The file stores equal constants once, even those of different blocks.
        constants = (x.data for x in made if x.operator == "CONST" and x.data is not None)
        constant_bytes = sum({xxhash.xxh3_128_digest(x): len(x) for x in constants}.values())
        if constant_bytes > schema.MAX_FILE_BYTES:
            raise UnsupportedError(
                f"The weights take {constant_bytes} bytes, and a .tosa file holds at most 2 GiB. "
                "Quantize the model, or split it."
            )
        return Encoded(
            _write(main, header),
            {tensor.name: tensor.origin for tensor in made if tensor.origin},
            [tensor.name for tensor in made if tensor.operator],
            _arena_bytes(main),
            constant_bytes,
        )

    def _lower(
        self,
        nodes: Iterable[Node],
        inputs: Sequence[tuple[str, Value]],
        outputs: Sequence[tuple[str, Value]],
        lowerings: LoweringTable,
    ) -> Block:
        self._lowerings = lowerings
        input_tensors = [self.input(name, value) for name, value in inputs]
        for node in nodes:
            self.node = node
            lowerings.emit(self, node)
        self.node = None
        output_tensors: list[Tensor] = []
        for name, value in outputs:
            tensor = self.named_output(name, value)
            # An input, a constant or an earlier output must be copied to be an output.
            if tensor in (*input_tensors, *output_tensors) or tensor.data is not None:
                tensor = self.operator("IDENTITY", [tensor], tensor.shape)
            tensor.name = name
            output_tensors.append(tensor)
        made = self._with_tied_tables(_needed(self._made, output_tensors))
        return Block(input_tensors, made, output_tensors)

    def _with_tied_tables(self, made: Sequence[Tensor]) -> list[Tensor]:
        """Turn each GATHER's table into a RESHAPE of a layer's weights, if it has their bytes."""
        tables = {x.operands[0] for x in made if x.operator == "GATHER"}
        weights = [x.operands[1] for x in made if x.operator == "CONV2D"]
        # These go first, since a table is usually read before the layer that shares it.
        moved: list[Tensor] = []
        for table in (x for x in made if x in tables and x.operator == "CONST"):
            twins = (x for x in weights if x.type == table.type and x.data == table.data)
            if (twin := next(twins, None)) and table.size > _MERGED_CONSTANT_BYTES:
                table.operator, table.data = "RESHAPE", None
                table.operands = twin, self.shape(table.shape)
                moved += table.operands
        return list(dict.fromkeys([*moved, *made]))


def encode(
    nodes: Iterable[Node],
    inputs: Sequence[tuple[str, Value]],
    outputs: Sequence[tuple[str, Value]],
    lowerings: LoweringTable,
    header: bytes = b"",
) -> Encoded:
    """Write legal nodes, in execution order, as one TOSA graph with named inputs and outputs.

    `header` is stored after the file's identifier, where readers of TOSA never look.
    """
    return GraphEmitter().encode(nodes, inputs, outputs, lowerings, header)


def _needed(made: Sequence[Tensor], outputs: Sequence[Tensor]) -> list[Tensor]:
    needed = set(outputs)
    for tensor in reversed(made):
        if tensor in needed:
            needed.update(tensor.operands, tensor.further_results)
    return [tensor for tensor in made if tensor in needed]


def _give_names(main: Block) -> None:
    """Give each nested block, and each tensor that has no name, one that is unique in the file."""
    numbers = itertools.count()
    for position, block in enumerate(main.all_blocks()):
        for tensor, number in zip((*block.made, *block.inputs), numbers, strict=False):
            layer = f"{tensor.origin.module}/" if tensor.origin and tensor.origin.module else ""
            tensor.name = tensor.name or f"{layer}{tensor.operator.lower() or 'value'}:{number}"
        block.name = f"block:{position}" if position else block.name


def _arena_bytes(block: Block) -> int:
    buffers = {tensor: Buffer(tensor.size, 0, 0) for tensor in block.inputs}
    workspaces = []
    for step, tensor in enumerate(block.made):
        if nested := _blocks_of(tensor):
            workspaces.append(Buffer(max(map(_arena_bytes, nested)), step, step))
        for operand in tensor.operands:
            if operand in buffers:
                buffers[operand].last = step
        if tensor.operator == "RESHAPE":
            # A reshaped constant takes no room either.
            if tensor.operands[0] in buffers:
                buffers[tensor] = buffers[tensor.operands[0]]
        elif tensor.data is None:
            buffers[tensor] = Buffer(tensor.size, step, step)
    for tensor in block.outputs:
        buffers[tensor].last = len(block.made)
    return plan_arena([*dict.fromkeys(buffers.values()), *workspaces], _ARENA_ALIGNMENT)


def _attributes(tensor: Tensor) -> Mapping[str, Any]:
    if tensor.operator in schema.WITH_NAN_MODE:
        return {**tensor.attributes, "nan_mode": schema.PROPAGATE_NAN}
    return {key: x.name if isinstance(x, Block) else x for key, x in tensor.attributes.items()}


def _as_table(block: Block) -> dict[str, Any]:
    inputs, made, outputs = block.inputs, block.made, block.outputs
    return {
        "name": block.name,
        "operators": [
            {
                "code": schema.CODES[tensor.operator],
                "attributes": (tensor.operator, _attributes(tensor)),
                "inputs": [operand.name for operand in tensor.operands],
                "outputs": [each.name for each in (tensor, *tensor.further_results)],
            }
            for tensor in made
            if tensor.operator
        ],
        "tensors": [
            {"name": tensor.name, "shape": tensor.shape, "type": tensor.type}
            | ({} if tensor.data is None else {"data": tensor.data})
            for tensor in (*inputs, *made)
            if tensor.type
        ],
        "inputs": [tensor.name for tensor in inputs],
        "outputs": [tensor.name for tensor in outputs],
        "shapes": [
            {"name": tensor.name, "rank": tensor.shape[0], "data": tensor.data}
            for tensor in made
            if not tensor.type
        ],
    }


def _write(main: Block, header: bytes) -> bytearray:
    regions = [{"name": block.name, "blocks": [_as_table(block)]} for block in main.all_blocks()]
    graph = {"version": schema.VERSION, "regions": regions}
    data = flatbuffer.write(schema.GRAPH, graph, schema.IDENTIFIER, len(header))
    data[schema.HEADER_OFFSET : schema.HEADER_OFFSET + len(header)] = header
    return data
