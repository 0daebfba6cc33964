"""Emits the steps of a method's graph, and of the graphs of its branches and loops."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from lowerdeck.backend import Compilation, Region, in_safe_order
from lowerdeck.ir import Graph, Node, Trait
from lowerdeck.pte.delegate import Delegate, EncodedStep, region_of
from lowerdeck.pte.emitter import BodyEmitter, KernelEmitter
from lowerdeck.pte.empty_tensors import skipped_when_empty
from lowerdeck.pte.plan import Plan, TensorSlot


@dataclass(frozen=True)
class StepEmitter:
    """Adds to a plan the calls of delegates and kernels for each graph's encoded steps."""

    compilation: Compilation
    delegate: Delegate
    plan: Plan
    steps: Mapping[Graph, Sequence[EncodedStep]]

    def tensors_for(self, graph: Graph) -> KernelEmitter:
        """Return a new emitter for one run of a graph, in which to bind its inputs."""
        steps = [each.step for each in self.steps[graph]]
        return KernelEmitter(self.plan, self.plan.data, graph, steps)

    def emit(self, graph: Graph, out: KernelEmitter) -> None:
        """Emit one run of a graph."""
        enclosing = self.plan.step
        for number, encoded in enumerate(self.steps[graph]):
            step = self.plan.step = encoded.step
            out.step = number
            with skipped_when_empty(out, step):
                if isinstance(step, Region):
                    self._call_delegate(step, self._caller(out, encoded))
                elif Trait.CONTROL_FLOW in step.op.traits:
                    self._control_flow(out, step)
                elif step.body:
                    self.compilation.lowerings.emit(self._caller(out, encoded), step)
                else:
                    self._kernel(out, step)
        self.plan.step = enclosing

    def _call_delegate(self, region: Region, caller: BodyEmitter) -> None:
        delegate, out = self.delegate, caller.tensors
        inputs = [
            out.slot(x) if (type := delegate.input_type(x.type)) == x.type else out.view(x, type)
            for x in region.inputs
        ]
        outputs = [out.result(y, reads_first=delegate.copies_inputs) for y in region.outputs]
        caller.call_body([*inputs, *outputs])

    def _caller(self, out: KernelEmitter, encoded: EncodedStep) -> BodyEmitter:
        """Store a step's payload, and return an emitter for calls of that payload."""
        region, payload = region_of(encoded.step), encoded.payload
        assert region
        assert payload
        segment = self.plan.data.payload(payload.data, payload.weight_bytes)
        self.plan.compile_specs[segment] = self.delegate.compile_specs(region)
        return BodyEmitter(out, self.delegate.id, segment, payload.constants)

    def _control_flow(self, out: KernelEmitter, node: Node) -> None:
        table, fallback = self.compilation.lowerings, self.compilation.target.fallback
        if fallback and not table.find(node):
            table = fallback.kernels
        table.emit(NestedEmitter(out, self), node)

    def _kernel(self, out: KernelEmitter, node: Node) -> None:
        fallback = self.compilation.target.fallback
        assert fallback
        before = Counter(self.plan.kernel_calls)
        fallback.kernels.emit(out, node)
        called = self.plan.kernel_calls - before
        self.compilation.kernels_of[node] = [
            name for name in called if name.startswith("aten::") and name != "aten::sym_size.int"
        ]


@dataclass(frozen=True)
class NestedEmitter:
    """The emitter that the lowering of a branch or a loop receives."""

    tensors: KernelEmitter
    """The emitter of the graph that holds the node."""
    _steps: StepEmitter

    def is_few_calls(self, graph: Graph) -> bool:
        """Return whether a nested graph is only one or two calls of the delegate."""
        steps = self._steps.steps[graph]
        return len(steps) in (1, 2) and all(each.payload for each in steps)

    def run(
        self,
        graph: Graph,
        inputs: Sequence[TensorSlot],
        destinations: Sequence[TensorSlot | None],
        writable: Collection[TensorSlot],
    ) -> list[TensorSlot]:
        """Emit one run of a nested graph, and return the slots that then hold its outputs.

        An output is computed into its destination where that is safe, and else copied there. Of
        the `inputs`, only the `writable` ones may be overwritten, or be destinations.
        """
        out, places = self._steps.tensors_for(graph), {slot.place for slot in writable}
        for value, slot in zip(graph.inputs, inputs, strict=True):
            out.bind(value, slot)
            if slot.place not in places:
                out.protect(slot)
        wanted = [(y, slot) for y, slot in zip(graph.outputs, destinations, strict=True) if slot]
        out.destinations |= wanted
        self._steps.emit(graph, out)
        copies = []
        for y, destination in wanted:
            if (source := out.slot(y)).place != destination.place:
                copies += [(source, destination)] if y.type.max_elements else []
            elif source is not destination and not y.type.is_static:
                out.point_at(source, destination)
        for source, destination in in_safe_order(
            copies, lambda a, b: a.place == b.place, lambda slot: out.copy(slot, into=slot.type)
        ):
            out.copy(source, into=destination)
        return [slot or out.slot(y) for y, slot in zip(graph.outputs, destinations, strict=True)]
