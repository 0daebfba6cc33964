"""The graph: SSA values that know their producer and their users, and nodes in running order."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from lowerdeck.ir.dims import Shape
from lowerdeck.ir.op import Attrs, Op, Trait
from lowerdeck.ir.origin import UNKNOWN, Origin
from lowerdeck.ir.precision import Precision
from lowerdeck.ir.quantization import Quantization
from lowerdeck.ir.types import TensorType


class Value:
    """A tensor: the result of a node, a constant (it has `data`), or an input of the graph."""

    __slots__ = ("__weakref__", "data", "name", "producer", "type", "users")

    def __init__(
        self,
        type: TensorType,
        producer: Node | None = None,
        data: torch.Tensor | None = None,
        name: str = "",
    ) -> None:
        self.type = type
        """The element type, shape and quantization."""
        self.producer = producer
        """The node that computes the value, or None for a constant or an input."""
        self.data = data
        """A constant's stored elements, or None for any other value."""
        self.name = name
        """The name of the input or parameter in the model, if the value is one."""
        self.users: dict[Node, None] = {}
        """The nodes that read the value. A dict keeps them in a repeatable order."""

    @staticmethod
    def constant(data: torch.Tensor, name: str = "", quant: Quantization | None = None) -> Value:
        """Return a constant that shares memory with `data`, which may have any strides."""
        return Value(TensorType.of(data).quantized(quant), data=data, name=name)

    @property
    def shape(self) -> Shape:
        """The size of each axis: an integer, or an expression of dynamic sizes."""
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the elements are stored, which is an integer type if quantized."""
        return self.type.dtype

    @property
    def quant(self) -> Quantization | None:
        """How the elements are quantized, or None if they are not."""
        return self.type.quant

    @property
    def real_data(self) -> torch.Tensor | None:
        """A constant's data, dequantized if it is quantized. None for any other value."""
        return (
            self.quant.dequantize(self.data) if self.quant and self.data is not None else self.data
        )

    @property
    def rank(self) -> int:
        """The number of axes."""
        return len(self.type.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the value's data is known at compile time."""
        return self.data is not None

    @property
    def only_user(self) -> Node | None:
        """The one node that reads this value, or None if there are several or none."""
        return next(iter(self.users)) if len(self.users) == 1 else None

    def made_by(self, *ops: Op) -> Node | None:
        """Return the node that produces this value, if its operator is one of `ops`."""
        return self.producer if self.producer and self.producer.op in ops else None

    def before_reshapes(self) -> Value:
        """Return the value that this one was reshaped from, skipping reshapes with a single use."""
        value = self
        while value.only_user and value.producer and value.producer.op.qualified_name == "reshape":
            value = value.producer.inputs[0]
        return value

    def __repr__(self) -> str:
        return f"<{self.name or self.producer or 'value'}: {self.type}>"


class Node:
    """One application of an operator to `inputs`, with `attrs`, that gives `outputs`."""

    __slots__ = (
        "attrs",
        "inputs",
        "is_erased",
        "next",
        "op",
        "origin",
        "outputs",
        "precision",
        "previous",
        "subgraphs",
    )

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value],
        attrs: Attrs,
        types: Iterable[TensorType],
        origin: Origin = UNKNOWN,
        precision: Precision = Precision.DEFAULT,
    ) -> None:
        self.op = op
        """The operator that the node applies."""
        self.inputs = tuple(inputs)
        """The operands, in the order of the operator's parameters."""
        self.attrs = attrs
        """The compile-time arguments, which are read by name: `node.attrs.stride`."""
        self.outputs = tuple(Value(type, self) for type in types)
        """The results."""
        self.origin = origin
        """Where in the model the node came from, for diagnostics."""
        self.precision = precision
        """How precisely the node must be computed."""
        self.subgraphs = tuple(each for each in vars(attrs).values() if isinstance(each, Graph))
        """The graphs nested in the node, which are the attributes that hold a `Graph`."""
        self.is_erased = False
        self.previous = self.next = self
        for value in self.inputs:
            value.users[self] = None

    @property
    def output(self) -> Value:
        """The first result, which for most operators is the only one."""
        return self.outputs[0]

    @property
    def body(self) -> Graph | None:
        """The nested graph of a node that has exactly one, as a loop does."""
        return self.subgraphs[0] if len(self.subgraphs) == 1 else None

    @property
    def has_effect(self) -> bool:
        """Whether the node must run even if nothing reads it: it is a check, or contains one."""
        return Trait.EFFECT in self.op.traits or any(
            node.has_effect for graph in self.subgraphs for node in graph
        )

    @property
    def arithmetic(self) -> int:
        """The number of multiply-accumulates or elementwise steps, at the largest shapes."""
        if Trait.MOVEMENT in self.op.traits or not self.outputs:
            return 0
        steps = self.op.steps_per_element(self) if self.op.steps_per_element else 1
        return steps * self.output.type.max_elements

    def __repr__(self) -> str:
        return f"<{self.op}>"


HOLD = Op("hold", "Keeps its operands alive.", lambda *types: (), lambda *tensors: ())


@dataclass(eq=False)
class State:
    """A tensor that keeps its value from one call to the next."""

    name: str
    initial: torch.Tensor
    """The first call's value, in the model's own type, even if it is stored quantized."""


class Graph:
    """A pure function. Only builders and rewriters edit it.

    `inputs` are the caller's tensors, and `states` maps each value that holds state on entry to
    that state. The function returns `outputs`, and `updates` gives the value that each written
    input or state holds afterwards.

    A graph may be nested in one node. It is then closed: it reads only its own inputs and
    constants, and has no state and no updates.
    """

    def __init__(self, inputs: Iterable[Value] = ()) -> None:
        self.inputs = list(inputs)
        """The values of the caller's tensors."""
        self.states: dict[Value, State] = {}
        """The state that each of these values holds on entry."""
        self._updated: tuple[Value, ...] = ()
        # Results are operands of this node, which closes the ring of nodes, so that a rewrite
        # treats them as it does any other use.
        self.end = Node(HOLD, (), Attrs({}), ())
        """A last node, whose `inputs` are the outputs and then the updated values."""

    @property
    def outputs(self) -> tuple[Value, ...]:
        """The values that the graph returns."""
        return self.end.inputs[: len(self.end.inputs) - len(self._updated)]

    @property
    def updates(self) -> dict[Value, Value]:
        """The value that each written input or state holds after a call."""
        return dict(zip(self._updated, self.end.inputs[len(self.outputs) :], strict=True))

    def set_results(
        self, outputs: Iterable[Value], updates: dict[Value, Value] | None = None
    ) -> None:
        """Set what the graph returns, and what it leaves in written inputs and state."""
        self._updated = tuple(updates or ())
        self.set_operands(self.end, (*outputs, *(updates or {}).values()))

    def __iter__(self) -> Iterator[Node]:
        """Yield the nodes in running order. Nodes may be added and erased during the walk."""
        nodes = []
        node = self.end.next
        while node is not self.end:
            nodes.append(node)
            node = node.next
        return (node for node in nodes if not node.is_erased)

    def all_graphs(self) -> Iterator[Graph]:
        """Yield this graph, and then each graph that is nested in it, at any depth.

        A graph may be edited when it is yielded, since its nodes are visited only afterwards.
        """
        yield self
        for node in self:
            for nested in node.subgraphs:
                yield from nested.all_graphs()

    def all_nodes(self) -> Iterator[Node]:
        """Yield the nodes in running order, each followed by those that are nested in it."""
        for node in self:
            yield node
            for nested in node.subgraphs:
                yield from nested.all_nodes()

    def constants(self) -> list[Value]:
        """Return each constant that the graph reads, once."""
        operands = (value for node in (*self, self.end) for value in node.inputs)
        return list(dict.fromkeys(value for value in operands if value.is_constant))

    def insert(self, node: Node, before: Node) -> None:
        """Insert a new node ahead of another. `Builder` is the usual way to do this."""
        node.previous, node.next = before.previous, before
        before.previous.next = node
        before.previous = node

    def replace_uses(self, old: Value, new: Value, users: Iterable[Node] | None = None) -> None:
        """Make `users`, by default all of them, read `new` where they read `old`."""
        if old is new:
            return
        for user in list(old.users if users is None else users):
            user.inputs = tuple(new if value is old else value for value in user.inputs)
            del old.users[user]
            new.users[user] = None

    def erase_if_unused(self, node: Node) -> None:
        """Erase a node that nothing reads and that has no effect, and whatever only it read."""
        if _is_unused(node):
            self.erase(node)

    def erase(self, node: Node) -> None:
        """Erase a node whose uses have all been replaced, and whatever only it read."""
        pending = [node]
        while pending:
            node = pending.pop()
            if node.is_erased:
                continue
            producers = [value.producer for value in node.inputs if value.producer]
            self.set_operands(node, ())
            node.previous.next, node.next.previous = node.next, node.previous
            node.is_erased = True
            pending.extend(filter(_is_unused, producers))

    def erase_unused(self) -> None:
        """Erase every node that leads to no result and has no effect."""
        for node in self:
            self.erase_if_unused(node)

    @staticmethod
    def set_operands(node: Node, operands: Iterable[Value]) -> None:
        """Give a node other operands, for which the types of its results must still be right."""
        for value in node.inputs:
            value.users.pop(node, None)
        node.inputs = tuple(operands)
        for value in node.inputs:
            value.users[node] = None


def _is_unused(node: Node) -> bool:
    for value in node.outputs:
        if value.users:
            return False
    return not node.has_effect


@dataclass(frozen=True)
class Port:
    """One of a method's flat inputs or outputs, as the caller sees it.

    A tensor port corresponds to the graph's next input or output. Any other port is a `literal`: a
    number, string or None that was fixed at export, or for an output, a dynamic size.
    """

    name: str
    type: TensorType | None = None
    channels_last: bool = False
    """Whether the caller's NCHW tensor is stored as NHWC, which is the graph value's shape."""
    literal: object = None
    model_dtype: torch.dtype | None = None
    """The model's 16-bit float type, if the file takes or gives another type in its place."""

    @property
    def real(self) -> Port:
        """This port with the model's own float type, in place of the file's quantized one."""
        if self.type and self.model_dtype:
            return replace(self, type=TensorType(self.model_dtype, self.type.shape))
        return replace(self, type=self.type.real) if self.type else self

    @property
    def stored(self) -> Port:
        """This port with plain integers, in place of the file's quantized ones."""
        if self.type and self.type.quant:
            return replace(self, type=TensorType(self.type.dtype, self.type.shape))
        return self


@dataclass
class Method:
    """One entry point of a model: its graph, and its inputs and outputs as callers see them."""

    graph: Graph
    inputs: list[Port]
    outputs: list[Port]
    assumptions: Sequence[str] = ()
    """Conditions on the inputs' sizes, beyond their ranges, without which the graph is wrong."""
    state_names: Mapping[str, State] = field(default_factory=dict)
    """Each state by the name that this method's model gives it, which may differ by method."""


@dataclass
class Module:
    """A whole model: one graph per method, over shared constants and state."""

    methods: dict[str, Method] = field(default_factory=dict)
    widened_from: torch.dtype | None = None
    """The model's 16-bit float type, if the graphs compute in float32 in its place."""

    @property
    def main_name(self) -> str:
        """The name of the main method: `forward`, or else the first."""
        return "forward" if "forward" in self.methods else next(iter(self.methods))

    @property
    def graphs(self) -> list[Graph]:
        """The graph of each method, each followed by the graphs that are nested in it."""
        return [graph for method in self.methods.values() for graph in method.graph.all_graphs()]

    @property
    def states(self) -> list[State]:
        """Each state of the model once, however many methods use it."""
        return list(
            dict.fromkeys(state for graph in self.graphs for state in graph.states.values())
        )
