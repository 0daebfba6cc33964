"""Branches and loops, whose nested graphs become subgraphs."""

from collections.abc import Sequence

from lowerdeck.backend import support_rule
from lowerdeck.ir import Graph, Node, TensorType, Value, ops
from lowerdeck.tflite.emitter import Emitter
from lowerdeck.tflite.lowerings.table import NO_OPERANDS, PLAIN, REAL_16, Data, builtin, kind_of
from lowerdeck.tflite.model import Operator, Tensor

_PASSED = PLAIN | REAL_16
_STACKED = _PASSED & ~(Data.UINT8 | Data.BOOL | Data.INT16)


class _Nested:
    """The emitter of a called subgraph, whose inputs are like some tensors of its caller."""

    def __init__(self, caller: Emitter, role: str, operands: Sequence[Tensor]) -> None:
        self.out = caller.nested(role)
        self.inputs = [self.out.add_input(x.type) for x in operands]
        self.out.sizes.inherit(caller.sizes)

    def emit(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        """Emit a graph on some of this subgraph's tensors, and return its results."""
        for x, argument in zip(graph.inputs, arguments, strict=True):
            self.out.bind(x, argument)
        self.out.file.emit_graph(self.out, graph)
        return list(map(self.out.tensor, graph.outputs))

    def written_by_each_call(self, result: Tensor) -> Tensor:
        """Return a result, or a copy of it if LiteRT could compute it once, while loading.

        An IF points a branch's outputs at its own memory. A kernel that has computed its result
        from constants would leave that memory unwritten, and the interpreter would later free it.
        BROADCAST_TO is a copy that always runs.
        """
        varying: set[Tensor | None] = set(self.inputs)
        for operator in self.out.subgraph.operators:
            if not varying.isdisjoint(operator.inputs):
                varying.update(operator.outputs)
        if result in varying or self.out.runtime.is_micro or not result.type.max_elements:
            return result
        shape = self.out.sizes.vector(result.type.shape)
        return self.out.apply("BROADCAST_TO", [result, shape], result.type)


def _varying(out: Emitter, values: Sequence[Value]) -> list[Tensor]:
    """Return the tensors of the values that are not constant, which a call must copy."""
    return [out.tensor(x) for x in values if not x.is_constant]


def _arguments(nested: _Nested, values: Sequence[Value], passed: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that hold values inside a subgraph, given those of `_varying`."""
    remaining = iter(passed)
    return [nested.out.tensor(x) if x.is_constant else next(remaining) for x in values]


@support_rule
def passes_known_types(node: Node) -> str | None:
    """Operands and results are float32, integers or booleans, or are quantized with one scale."""
    values = (x for x in (*node.inputs, *node.outputs) if not x.is_constant)
    return next((f"one is {x.type}" for x in values if not kind_of(x) & _PASSED), None)


@builtin(ops.cond, litert=_PASSED, micro=_PASSED, data=NO_OPERANDS, rules=[passes_known_types])
def cond(out: Emitter, node: Node) -> None:
    predicate, *values = node.inputs
    operands, positions = _varying(out, values), {}
    for role, graph in (("then", node.attrs.if_true), ("else", node.attrs.if_false)):
        branch = _Nested(out, role, operands)
        for result in branch.emit(graph, _arguments(branch, values, branch.inputs)):
            branch.out.add_output(branch.written_by_each_call(result))
        positions[f"{role}_subgraph"] = branch.out.position
    results = [Tensor(out.runtime.stored(y.type)) for y in node.outputs]
    inputs = [out.tensor(predicate), *operands, *out.sizes.of_symbols()]
    out.append(Operator("IF", inputs, results, positions))
    _bind(out, node, results)


def _bind(out: Emitter, node: Node, results: Sequence[Tensor]) -> None:
    for y, result in zip(node.outputs, results, strict=True):
        out.bind(y, result)


def _loop(
    out: Emitter, operands: Sequence[Tensor], test: _Nested, body: _Nested, new: Sequence[Tensor]
) -> list[Tensor]:
    """Emit a WHILE whose first operands become `new` in each step, and return their last values."""
    for result in new:
        body.out.add_output(result)
    body.out.subgraph.outputs += body.out.subgraph.inputs[len(new) :]
    inputs = [*operands, *out.sizes.of_symbols()]
    results = [Tensor(x.type) for x in inputs]
    positions = {"condition_subgraph": test.out.position, "body_subgraph": body.out.position}
    out.append(Operator("WHILE", inputs, results, positions))
    return results[: len(new)]


@builtin(
    ops.while_loop, litert=_PASSED, micro=_PASSED, data=NO_OPERANDS, rules=[passes_known_types]
)
def while_loop(out: Emitter, node: Node) -> None:
    carried, invariant = node.inputs[: node.attrs.carried], node.inputs[node.attrs.carried :]
    operands = [*map(out.tensor, carried), *_varying(out, invariant)]
    test, body = (_Nested(out, role, operands) for role in ("condition", "body"))
    test.out.add_output(test.inputs[0])
    current, passed = body.inputs[: len(carried)], body.inputs[len(carried) :]
    new = body.emit(node.attrs.body, [*current, *_arguments(body, invariant, passed)])
    _bind(out, node, _loop(out, operands, test, body, new))


@support_rule
def rows_have_known_types(node: Node) -> str | None:
    """The sequences and the stacked results are float32, quantized, int8, int32 or int64."""
    carried = node.attrs.carried
    rows = (*node.inputs[carried : carried + node.attrs.sequences], *node.outputs[carried:])
    return next((f"one is {x.type}" for x in rows if not kind_of(x) & _STACKED), None)


@builtin(
    ops.scan,
    litert=_PASSED,
    micro=_PASSED,
    data=NO_OPERANDS,
    rules=[passes_known_types, rows_have_known_types],
    note="It is a WHILE that counts its steps.",
)
def scan(out: Emitter, node: Node) -> None:
    carried, others = node.inputs[: node.attrs.carried], node.inputs[node.attrs.carried :]
    steps = others[0].shape[0]
    stacks = [_zeros(out, y.type) for y in node.outputs[len(carried) :]]
    changing = [out.constant([0]), *map(out.tensor, carried), *stacks]
    operands = [*changing, *_varying(out, others)]
    test, body = (_Nested(out, role, operands) for role in ("condition", "body"))
    goes_on = test.out.elementwise("LESS", test.inputs[0], test.out.sizes.of(steps))
    test.out.add_output(goes_on)

    inner, (step, *current) = body.out, body.inputs[: len(changing)]
    row = inner.elementwise("SUB", inner.sizes.of(steps - 1), step) if node.attrs.reverse else step
    given = _arguments(body, others, body.inputs[len(changing) :])
    rows = [_row_of(inner, x, row) for x in given[: node.attrs.sequences]]
    results = body.emit(node.attrs.body, [*current[: len(carried)], *rows, *given[len(rows) :]])
    pairs = zip(current[len(carried) :], results[len(carried) :], strict=True)
    stacked = [_with_row(inner, stack, row, result) for stack, result in pairs]
    new = [inner.elementwise("ADD", step, 1), *results[: len(carried)], *stacked]
    _bind(out, node, _loop(out, operands, test, body, new)[1:])


def _zeros(out: Emitter, type: TensorType) -> Tensor:
    stored = out.runtime.stored(type)
    zero = out.constant([0], stored.dtype, stored.quant)
    return out.apply("BROADCAST_TO", [zero, out.sizes.vector(type.shape)], type)


def _corner(out: Emitter, row: Tensor, rank: int) -> Tensor:
    """Return the position of a row's first element."""
    return out.once((row, rank), lambda: out.pad(row, [(0, rank - 1)], 0))


def _row_of(out: Emitter, sequence: Tensor, row: Tensor) -> Tensor:
    type = sequence.type.with_shape(sequence.type.shape[1:])
    if not out.runtime.is_micro:
        # After a SLICE at a computed position, LiteRT would treat every shape as dynamic.
        return out.apply("GATHER", [sequence, out.reshape(row, ())], type, axis=0)
    operands = [sequence, _corner(out, row, sequence.type.rank), out.sizes.vector((1, *type.shape))]
    return out.reshape(out.apply("SLICE", operands, type.with_shape((1, *type.shape))), type.shape)


def _with_row(out: Emitter, stack: Tensor, row: Tensor, values: Tensor) -> Tensor:
    update = out.reshape(values, (1, *values.type.shape))
    operands = [stack, update, _corner(out, row, stack.type.rank)]
    return out.apply("DYNAMIC_UPDATE_SLICE", operands, stack.type)
