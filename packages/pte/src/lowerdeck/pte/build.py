"""The passes that turn a legal module into a `.pte`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from lowerdeck.backend import (
    CHECKSUM_BYTES,
    Artifact,
    Compilation,
    Memory,
    Region,
    Serializer,
    Step,
    align,
    flatbuffer,
    partition,
    seal,
)
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Graph, Trait, dtype_name
from lowerdeck.passes import Pass
from lowerdeck.pte import metadata, schema
from lowerdeck.pte.data import DataSegments
from lowerdeck.pte.delegate import Delegate, encode_steps, peak_internal_bytes
from lowerdeck.pte.empty_tensors import split_by_emptiness
from lowerdeck.pte.method import MethodEmitter
from lowerdeck.pte.plan import Plan
from lowerdeck.pte.reader import describe
from lowerdeck.pte.releases import minimum_runtime
from lowerdeck.pte.state import StateArena
from lowerdeck.pte.steps import StepEmitter
from lowerdeck.pte.weights_file import SEPARATE_WEIGHTS, write_weights


def pte_serializer(name: str, delegate: Delegate) -> Serializer:
    """Return a serializer that writes a `.pte`, in which each region is a call of `delegate`."""
    return Serializer(
        name,
        ".pte",
        lambda: PteBuild(delegate).passes(),
        describe,
        takes_methods=True,
        takes_constant_methods=True,
    )


def _graphs_with_steps(graph: Graph) -> Iterator[Graph]:
    """Yield a method's graph and those of its branches and loops. Any other body is one region."""
    yield graph
    for node in graph.all_nodes():
        yield from node.subgraphs if Trait.CONTROL_FLOW in node.op.traits else ()


class PteBuild:
    """The state of writing one `.pte`, for a serializer that adds passes of its own."""

    def __init__(self, delegate: Delegate) -> None:
        self.details: dict[str, Any] = {}
        """Further facts for `lowerdeck inspect` to show, which must be JSON data."""
        self._delegate = delegate
        self._data = DataSegments()
        self._steps: dict[Graph, list[Step]] = {}
        self._plans: list[Plan] = []
        self._state_arena: StateArena | None = None

    @property
    def regions(self) -> list[Region]:
        """The regions that the delegate will run, available after the pass `partition`."""
        return [
            step for steps in self._steps.values() for step in steps if isinstance(step, Region)
        ]

    def passes(self) -> Sequence[Pass[Compilation]]:
        """Return the passes `partition`, `emit`, `plan-memory` and `serialize`.

        Those after `partition` may be run again, to write the file with other payloads.
        """
        return [
            Pass("partition", self._partition, self._format_steps),
            Pass("emit", self._emit, lambda _: "\n\n".join(map(Plan.format_calls, self._plans))),
            Pass(
                "plan-memory",
                self._plan_memory,
                lambda _: "\n\n".join(map(Plan.format_memory, self._plans)),
            ),
            Pass(
                "serialize",
                self._serialize,
                lambda done: f"{done.artifact and done.artifact.size} bytes",
            ),
        ]

    def _partition(self, compilation: Compilation) -> None:
        self._steps, self._state_arena = {}, None
        for method in compilation.module.methods.values():
            for port in (*method.inputs, *method.outputs):
                if port.type and port.type.dtype not in schema.SCALAR_TYPES:
                    raise UnsupportedError(
                        f"`{port.name}` is {dtype_name(port.type.dtype)}, which a .pte cannot "
                        "hold. Convert it to a floating-point or integer type inside the model."
                    )
            for graph in _graphs_with_steps(method.graph):
                steps = partition(graph, compilation.lowerings.find, self._delegate.max_ports)
                self._steps[graph] = [part for step in steps for part in split_by_emptiness(step)]

    def _format_steps(self, compilation: Compilation) -> str:
        methods = compilation.module.methods.items()
        lines = (line for name, each in methods for line in self._lines(f"{name}: ", each.graph))
        return "\n".join(lines)

    def _lines(self, prefix: str, graph: Graph) -> Iterator[str]:
        for step in self._steps.get(graph, ()):
            if isinstance(step, Region):
                yield f"{prefix}region of {', '.join(node.op.name for node in step.nodes)}"
                continue
            yield f"{prefix}{step.op.name}"
            for number, nested in enumerate(step.subgraphs):
                yield from self._lines(f"{prefix}  {number}: ", nested)

    def _emit(self, compilation: Compilation) -> None:
        module = compilation.module
        self._data, self._plans = DataSegments(), []
        self._data.has_separate_weights = bool(compilation.options.get(SEPARATE_WEIGHTS.name))
        if len(module.methods) > 1 and module.states:
            self._state_arena = StateArena(module)
        encoded = {
            graph: list(encode_steps(steps, self._delegate, compilation.lowerings, self._data))
            for graph, steps in self._steps.items()
        }
        for name in module.methods:
            plan = Plan(name, self._data, self._state_arena)
            steps = StepEmitter(compilation, self._delegate, plan, encoded)
            self._plans.append(MethodEmitter(steps).run())

    def _plan_memory(self, compilation: Compilation) -> None:
        for plan in self._plans:
            plan.plan_memory()

    def _constant_plans(self, compilation: Compilation) -> Iterator[Plan]:
        """Yield a plan with no instructions for each constant method."""
        for name, results in compilation.constant_methods.items():
            plan = Plan(name, self._data)
            plan.outputs += map(plan.literal, results)
            yield plan

    def _serialize(self, compilation: Compilation) -> None:
        methods = [plan.as_table() for plan in (*self._plans, *self._constant_plans(compilation))]
        input_names = {
            name: [port.name for port in method.inputs]
            for name, method in compilation.module.methods.items()
        }
        kernel_calls = dict(sum((plan.kernel_calls for plan in self._plans), Counter[str]()))
        runtime = minimum_runtime(self._delegate.oldest_release, kernel_calls)
        scales = {
            name: metadata.scales_of(each) for name, each in compilation.module.methods.items()
        }
        recorded = metadata.Metadata(input_names, runtime, scales, self.details)
        notes = {metadata.KEY: recorded.encode()}
        fields, chunks = self._data.lay_out(notes)
        program = {
            "methods": methods,
            "inline_constants": [],
            "inline_payloads": [],
            **fields,
        }
        head = flatbuffer.write(
            schema.PROGRAM, program, schema.IDENTIFIER, schema.HEADER.size + CHECKSUM_BYTES
        )
        start = align(len(head), schema.SEGMENT_ALIGNMENT)
        sizes = schema.HEADER.size, len(head), start, sum(map(len, chunks))
        schema.HEADER.pack_into(head, schema.HEADER_OFFSET, schema.HEADER_MAGIC, *sizes)
        head += bytes(start - len(head))
        seal(head, schema.CHECKSUM_OFFSET, chunks)

        arenas = [plan.arena_bytes for plan in self._plans]
        state, is_separate = self._state_arena, self._data.has_separate_weights
        compilation.artifact = Artifact(
            [memoryview(head), *chunks],
            Memory(
                arena_bytes=max(arenas) + state.size if state else sum(arenas),
                scratch_bytes=max(map(peak_internal_bytes, self.regions), default=0),
                constant_bytes=self._data.constant_bytes,
            ),
            delegate_calls=sum(plan.delegate_calls for plan in self._plans),
            kernel_calls=kernel_calls,
            minimum_runtime=runtime,
            settings={"share_memory_arenas": "required"} if state and state.shared else {},
            calls={plan.name: plan.steps_of_instructions for plan in self._plans},
            companions={schema.WEIGHTS_SUFFIX: write_weights(self._data)} if is_separate else {},
        )
