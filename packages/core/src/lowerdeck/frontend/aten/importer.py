"""Turns an exported program into an IR method, with its inputs, weights, state and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind

from lowerdeck import limits
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.frontend.aten import converters as _converters  # noqa: F401  (fills CONVERTERS)
from lowerdeck.frontend.aten import schemas
from lowerdeck.frontend.aten.calls import CallImporter
from lowerdeck.frontend.aten.fx_graphs import GraphImporter, all_calls, origin_of
from lowerdeck.frontend.aten.prechecks import refuse_oversize, refuse_training
from lowerdeck.frontend.aten.registry import CONVERTERS, Converter
from lowerdeck.frontend.stored_tensors import MemoryKey, StoredTensors
from lowerdeck.frontend.symbolic.guards import check_guards
from lowerdeck.frontend.symbolic.scalars import Scalar, value_of
from lowerdeck.frontend.symbolic.sizes import SizeReader
from lowerdeck.ir import (
    Builder,
    Graph,
    Method,
    Module,
    Origin,
    Port,
    State,
    Value,
    dims,
    dtype_name,
)
from lowerdeck.ir.nesting import trim_operands
from lowerdeck.ir.ops.spatial import channels_first_order, channels_last_order

_MUTATIONS = (
    OutputKind.BUFFER_MUTATION,
    OutputKind.USER_INPUT_MUTATION,
    OutputKind.PARAMETER_MUTATION,
)


def import_program(
    program: ExportedProgram, converters: Mapping[str, Converter] | None = None
) -> Module:
    """Return the program as a module with one method. `converters` add to the built-in ones."""
    importer = ProgramImporter(program, converters or {})
    return Module({"forward": importer.finish(importer.import_calls())})


def _is_channels_last(fake: Any) -> bool:
    from torch._prims_common import is_contiguous_for_memory_format_or_false as has_format

    return (
        isinstance(fake, torch.Tensor)
        and fake.dim() == 4
        and has_format(fake, memory_format=torch.channels_last)
        and not has_format(fake, memory_format=torch.contiguous_format)
    )


def _in_stored_order(b: Builder, port: Port, value: Value) -> Value:
    return b.transpose(value, channels_last_order(4)) if port.channels_last else value


def _refuse_complex(ports: Sequence[Port]) -> None:
    for port in ports:
        if port.type and port.type.dtype.is_complex:
            raise UnsupportedError(
                f"`{port.name}` is {dtype_name(port.type.dtype)}, and complex tensors can exist "
                "only inside a model. Pass pairs of floats instead, with `torch.view_as_real` and "
                "`torch.view_as_complex`."
            )


class ProgramImporter:
    """Imports one program in two stages, so that programs can agree on their state in between."""

    def __init__(
        self,
        program: ExportedProgram,
        converters: Mapping[str, Converter],
        assigned: int = 0,
        lower_bounds: Mapping[str, int] | None = None,
    ) -> None:
        """Prepare to import a program whose last `assigned` outputs are new values of state.

        Those outputs get no port. `converters` add to the built-in ones, and `lower_bounds`
        replaces the lower bounds of symbols, by name.
        """
        converters = CONVERTERS | dict(converters)
        self._program = program
        self._ports_wanted = len(program.graph_signature.user_outputs) - assigned
        self._graph = Graph()
        self._sizes = SizeReader(program.range_constraints, lower_bounds)
        self._stored = StoredTensors(program)
        self._fakes = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
        self._calls = list(all_calls(program.graph_module))
        self._input_ports: list[Port] = []
        self._output_ports: list[Port] = []
        self._outputs: list[Value] = []
        self._inputs: dict[Value, tuple[Tensor, Port]] = {}

        fake_mode = detect_fake_mode(self._fakes) or FakeTensorMode(allow_non_fake_inputs=True)
        targets = {node.target for node in self._calls}
        has_writes = any(
            isinstance(op, OpOverload) and schemas.written_arguments(op) for op in targets
        )
        calls = CallImporter(self._graph, self._sizes, fake_mode, converters, has_writes)
        self._graphs = GraphImporter(self._graph, self._sizes, calls)

    def import_calls(self) -> dict[MemoryKey, State]:
        """Import every call, and return a state for each stored tensor that the calls write."""
        refuse_training(self._calls)
        refuse_oversize(self._calls)
        signature = self._program.graph_signature
        operands = list(map(self._placeholder, signature.input_specs, self._fakes))
        results = self._graphs.run(self._program.graph_module, operands)

        b = Builder(self._graph, origin=Origin("output"))
        nodes: Any = self._program.graph.output_node().args[0]
        mutations = []
        for spec, result, node in zip(signature.output_specs, results, nodes, strict=True):
            if spec.kind in _MUTATIONS:
                mutations.append((spec.target, result.read(b)))
            elif spec.kind != OutputKind.USER_OUTPUT:
                continue
            elif len(self._output_ports) == self._ports_wanted:
                self._outputs.append(result.read(b))
            else:
                port, value = self._output(b, f"output_{len(self._output_ports)}", result, node)
                self._output_ports.append(port)
                self._outputs += [value] if value else []
        # A functionalized program has no in-place calls, and lists its writes among its outputs.
        by_name = {
            spec.target or spec.arg.name: operand
            for spec, operand in zip(signature.input_specs, operands, strict=True)
        }
        for target, value in mutations:
            by_name[target or ""].write(b, value)
        return self._stored.written()

    def finish(self, states: Mapping[MemoryKey, State], guards: Sequence[str] = ()) -> Method:
        """Return the method, given the state of all methods. `guards` add to the program's own."""
        b = Builder(self._graph, origin=Origin("output"))
        updates = {
            value: _in_stored_order(b, port, tensor.read(b))
            for value, (tensor, port) in self._inputs.items()
            if tensor.writes
        }
        self._graph.set_results(self._outputs, updates | self._stored.settle(b, states))
        # Only now is it known which stored tensors are constants.
        for graph in self._graph.all_graphs():
            trim_operands(graph)
        assumptions = check_guards(self._graph, self._program, self._input_ports, guards)
        self._graph.erase_unused()
        _refuse_complex([*self._input_ports, *self._output_ports])
        return Method(
            self._graph,
            self._input_ports,
            self._output_ports,
            assumptions,
            {value.name: state for value, state in self._graph.states.items()},
        )

    def _placeholder(self, spec: InputSpec, fake: Any) -> Any:
        if spec.kind in (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR):
            return self._stored.tensor(spec.target or "", fake)
        if isinstance(fake, torch.Tensor):
            return self._input(spec.arg.name, fake)
        if spec.kind != InputKind.USER_INPUT or not hasattr(spec.arg, "value"):
            raise UnsupportedError(
                f"The input `{spec.arg.name}` is neither a tensor nor a fixed number or string. "
                "Pass it as a tensor."
            )
        self._input_ports.append(Port(spec.arg.name, literal=spec.arg.value))
        return spec.arg.value

    def _input(self, name: str, fake: torch.Tensor) -> Tensor:
        type = self._sizes.type_of(fake)
        for axis, size in enumerate(type.shape):
            if dims.upper(size) >= dims.UNBOUNDED:
                raise LowerdeckError(
                    f"Axis {axis} of the input `{name}` is dynamic but has no upper bound, and "
                    'memory is planned at the bound. Give one: `Dim("length", max=512)`.'
                )
        if type.max_elements > limits.TENSOR_ELEMENTS:
            raise UnsupportedError(
                f"The input `{name}`, {type.with_ranges()}, may have more than the limit of "
                f"{limits.TENSOR_ELEMENTS:,} elements. Lower its sizes or their bounds."
            )
        port = Port(name, type, _is_channels_last(fake))
        stored_order = channels_last_order(4) if port.channels_last else range(type.rank)
        value = Value(type.with_shape(type.shape[axis] for axis in stored_order), name=name)
        b = Builder(self._graph, origin=Origin("input"))
        tensor = Tensor(
            b.transpose(value, channels_first_order(4)) if port.channels_last else value, fake
        )
        self._graph.inputs.append(value)
        self._input_ports.append(port)
        self._inputs[value] = tensor, port
        return tensor

    def _output(self, b: Builder, name: str, result: Any, node: Any) -> tuple[Port, Value | None]:
        value = value_of(b, result)
        if not isinstance(value, Value):
            return Port(name, literal=value), None
        if isinstance(result, Scalar):
            raise UnsupportedError(
                "The model returns a Python number that it computes at run time.\n"
                f"  {origin_of(node)}\n  Return it as a tensor."
            )
        port = Port(name, value.type, self._returns_channels_last(node))
        return port, _in_stored_order(b, port, value)

    def _returns_channels_last(self, node: torch.fx.Node) -> bool:
        """Return whether an output is stored channels-last in the compiled file.

        Strides that come only from a `permute` do not count, because a permute copies at run time.
        """
        if not _is_channels_last(node.meta.get("val")) or "permute" in str(node.target):
            return False
        formats: Sequence[Any] = [call.kwargs.get("memory_format") for call in self._calls]
        return torch.channels_last in formats or any(map(_is_channels_last, self._fakes))
