"""Turns a legal module into a `Model`, and a model into the artifact that is saved."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import torch

from lowerdeck.backend import Artifact, FileTensor, LoweringTable, Memory, plan_arena
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Expr, Graph, Method, Module, Node, Port, TensorType, Value, dtype_name
from lowerdeck.tflite import arena
from lowerdeck.tflite.emitter import Emitter, FileState
from lowerdeck.tflite.interface import Interface, MethodInterface
from lowerdeck.tflite.model import Model
from lowerdeck.tflite.rules import is_beyond_int32
from lowerdeck.tflite.runtimes import MICRO, Runtime
from lowerdeck.tflite.state import Variables, unused_name
from lowerdeck.tflite.writer import constant_bytes, write_model

_MICRO_PORT_TYPES = (
    torch.float32, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
)  # fmt: skip
_LITERT_PORT_TYPES = (*_MICRO_PORT_TYPES, torch.float16, torch.float64)


def emit_node(out: Emitter, node: Node, lowerings: LoweringTable) -> None:
    """Emit a node, unless the operator before it has computed it as a fused activation."""
    if not (node.outputs and out.is_bound(node.output)):
        lowerings.emit(out, node)


def emit_module(
    module: Module,
    runtime: Runtime,
    emit_graph: Callable[[Emitter, Graph], None],
    details: Mapping[str, Any] | None = None,
) -> Model:
    """Return a model with a subgraph and a signature for each method, and variables for state.

    `emit_graph` emits the nodes of a method, a branch or a loop's body, whose inputs are bound.
    `details` are further facts for `lowerdeck inspect` to show, and must be JSON data.
    """
    file, variables = FileState(runtime, emit_graph), Variables(module)
    names = sorted(module.methods, key=lambda name: name != module.main_name)
    emitters = {name: Emitter(file, name) for name in names}
    methods = {}
    for name, method in module.methods.items():
        methods[name] = _emit_method(emitters[name], method, variables)
        file.model.signatures[name] = emitters[name].position
    Interface(methods, runtime.name, file.checks, details or {}).store_in(file.model)
    return file.model


def _emit_method(out: Emitter, method: Method, variables: Variables) -> MethodInterface:
    graph, names = method.graph, list[str]()

    def name_of(wanted: str, value: Value | None = None) -> str:
        if value:
            _check_port(out.runtime, wanted, value)
        names.append(unused_name(wanted, names))
        return names[-1]

    for port, x in zip(_tensor_ports(method.inputs), graph.inputs, strict=True):
        out.bind(x, out.add_input(x.type, name_of(port.name, x)))
    out.sizes.require_input_shapes()
    variables.read(out, graph)
    out.file.emit_graph(out, graph)
    variables.write(out, graph)
    results = iter(graph.outputs)
    for port in method.outputs:
        if port.type:
            y = next(results)
            name = name_of(port.name, y)
            out.add_output(out.tensor(y), name)
        elif isinstance(port.literal, Expr):
            out.add_output(out.reshape(out.sizes.of(port.literal), ()), name_of(port.name))
    written = [position for position, x in enumerate(graph.inputs) if x in graph.updates]
    for position in written:
        new = graph.updates[graph.inputs[position]]
        out.add_output(out.tensor(new), name_of(f"{names[position]}.next"))
    return MethodInterface(method.inputs, method.outputs, written)


def _tensor_ports(ports: list[Port]) -> Iterator[Port]:
    return (port for port in ports if port.type)


def _check_port(runtime: Runtime, name: str, value: Value) -> None:
    """Refuse an input or output that the runtime cannot hold, even if no operator touches it."""
    if value.dtype not in (_MICRO_PORT_TYPES if runtime.is_micro else _LITERT_PORT_TYPES):
        problem = f"is {dtype_name(value.dtype)}. Convert it to float32 outside the model"
    elif runtime.is_micro and not value.type.is_static:
        problem = "has a dynamic shape. Compile without `dynamic_shapes`"
    elif runtime.is_micro and is_beyond_int32(value):
        problem = "holds numbers beyond the range of int32. Keep those in the application"
    else:
        return
    raise UnsupportedError(f"{runtime.name} cannot take or return `{name}`, which {problem}.")


def to_artifact(model: Model, arena_alignment: int = arena.ALIGNMENT) -> Artifact:
    """Encode a model that `emit_module` made, with the facts that the report shows about it.

    For TensorFlow Lite Micro, `arena_bytes` is the whole arena, and `setup_code` declares the arena
    with `arena_alignment` and registers the operators.
    """
    interface = Interface.of(model)
    is_micro = interface.runtime == MICRO.name
    buffers = list(arena.tensor_lifetimes(model).values())
    planned = arena.arena_bytes(model) if is_micro else plan_arena(buffers, arena.ALIGNMENT)
    return Artifact(
        [memoryview(write_model(model))],
        Memory(planned, scratch_bytes=0, constant_bytes=constant_bytes(model)),
        delegate_calls=sum(model.custom_calls().values()),
        kernel_calls=model.builtin_calls(),
        file_io=list(_file_io(model, interface)),
        setup_code=arena.setup_code(model, planned, arena_alignment) if is_micro else (),
    )


def _file_io(model: Model, interface: Interface) -> Iterator[FileTensor]:
    """Yield the inputs and outputs of the main method's subgraph."""
    subgraph = model.subgraphs[0]
    method = interface.methods[subgraph.name]
    returned = [port for port in method.outputs if port.type or isinstance(port.literal, Expr)]
    for port, x in zip(_tensor_ports(list(method.inputs)), subgraph.inputs, strict=True):
        yield _file_tensor("input", x.name, x.type, port)
    for port, y in zip(returned, subgraph.outputs, strict=False):
        yield _file_tensor("output", y.name, y.type, port)
    for position, y in zip(method.written, subgraph.outputs[len(returned) :], strict=True):
        note = f"the new value of `{subgraph.inputs[position].name}`"
        yield FileTensor("output", y.name, y.type, note)


def _file_tensor(
    side: Literal["input", "output"], name: str, type: TensorType, port: Port
) -> FileTensor:
    if not port.type:
        return FileTensor(side, name, type, "a size")
    notes = ["channels-last"] if port.channels_last else []
    if port.type.quant:
        notes.append(f"quantized with {port.type.quant}")
    elif port.type.dtype != type.dtype:
        notes.append(f"{dtype_name(port.type.dtype)} in the model")
    return FileTensor(side, name, type, "; ".join(notes))
