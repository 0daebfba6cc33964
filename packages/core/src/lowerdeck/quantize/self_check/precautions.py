"""The mends that need no failed check: for known weak spots, and for gaps in the calibration."""

import math
from collections.abc import Iterable, Mapping

import torch

from lowerdeck.backend import Floats
from lowerdeck.ir import Node, Value
from lowerdeck.quantize.calibration.batches import model_inputs
from lowerdeck.quantize.self_check import stand_ins, weak_spots
from lowerdeck.quantize.self_check.checking import Check
from lowerdeck.quantize.self_check.judged_data import JudgedData
from lowerdeck.quantize.self_check.raising import Raised, node_keys, precision_name
from lowerdeck.quantize.summary import Mend
from lowerdeck.quantize.trials import Plan

_SLOWEST_IN_16_BITS = 2000
"""The longest time constant, in calls, with which 16-bit state comes within 3% of its goal."""
_MOST_WORK = 50_000
"""The budget for a repeated stream, in the time of one small node."""


class Precautions:
    """Adds to the plan of a static scheme the mends that its graphs and batches call for."""

    def __init__(self, data: JudgedData, may_use_float: bool) -> None:
        self._data, self._may_use_float = data, may_use_float
        self._plan, self._schemes = data.first.plan, data.first.quantizer.schemes
        self._wider = next((each for each in self._schemes.finer if each.activations), None)

    def plan(self, check: Check) -> Plan:
        """Return the plan with those mends. They may add to the judged data's batches."""
        graphs = self._data.graphs
        if any(any(weak_spots.unlike_concats(graph, check.peaks)) for graph in graphs.values()):
            # A few calls may miss the largest values.
            self._keep_concats_apart(self._data.thorough_check().peaks)
        for name, graph in graphs.items():
            slow = list(weak_spots.slow_states(graph))
            # A target with floats of its own keeps all state in float.
            if self._schemes.default.policy.floats is not Floats.NATIVE:
                for state in slow:
                    self._widen_state(name, state)
            if slow and len(slow) == len(graph.states) and all(x.time_constant for x in slow):
                self._let_state_settle(name, max(state.time_constant for state in slow))
            self._feed_back_returned_state(name)
        return self._plan

    def _raised(self, name: str, nodes: Iterable[Node], scheme: str) -> Raised:
        keys = node_keys(name, self._data.graphs[name])
        return {keys[node]: scheme for node in nodes if not self._schemes.is_named_by_user(node)}

    def _keep_concats_apart(self, peaks: Mapping[Value, float]) -> None:
        if not self._may_use_float and not self._wider:
            return
        scheme = None if self._may_use_float else self._wider
        has_8_bit_io = self._plan.options.io in ("int8", "uint8")
        for name, graph in self._data.graphs.items():
            for found in weak_spots.unlike_concats(graph, peaks):
                concat = found.nodes[0]
                is_pinned = has_8_bit_io and any(n.output in graph.outputs for n in found.nodes)
                if not is_pinned and self._is_in_8_bits(name, concat):
                    why = f"it joins tensors whose ranges differ {found.ratio:.0f} times"
                    mend = Mend.of(f"Raised to {precision_name(scheme)}", why, [concat])
                    raised = self._raised(name, found.nodes, scheme.name if scheme else "float")
                    self._plan = self._plan.with_mend(mend, raised)

    def _is_in_8_bits(self, name: str, node: Node) -> bool:
        recipe = self._data.first.simulations[name].recipes.get(node)
        is_narrow = recipe and recipe.result and recipe.result.width == 8
        return bool(is_narrow) and not self._schemes.is_named_by_user(node)

    def _widen_state(self, name: str, state: weak_spots.SlowState) -> None:
        is_too_slow = state.time_constant > _SLOWEST_IN_16_BITS
        is_wide = self._schemes.default.activations == torch.int16
        if self._may_use_float and (is_too_slow or not (self._wider or is_wide)):
            scheme = None
        elif not (scheme := self._wider):
            return
        if raised := self._raised(name, state.nodes, scheme.name if scheme else "float"):
            what = f"`{state.name}` and its update are kept in {precision_name(scheme)}"
            why = f"each call keeps {state.gain:.6g} of it, and rounding would lose what is added"
            self._plan = self._plan.with_mend(Mend.of(what, why, state.nodes[-1:]), raised)

    def _let_state_settle(self, name: str, time_constant: int) -> None:
        """Repeat a stream that ends before slow state has reached the values that it will hold."""
        batches = self._data.batches[name]
        calls = min(3 * time_constant, _MOST_WORK / self._data.work(name))
        if len(batches) < calls / 2:
            repeats = math.ceil(calls / len(batches))
            why = f"the state takes about {3 * time_constant} calls to settle"
            mend = Mend(f"The calibration data is read {repeats} times", why)
            self._calibrate_on(name, list(batches) * repeats, mend)

    def _feed_back_returned_state(self, name: str) -> None:
        """Calibrate a model that is always given zeros for its state on the state it returns."""
        graph, ports = self._data.graphs[name], self._data.first.simulations[name].ports
        first_call = self._data.to_calls(name, self._data.batches[name][:1])
        if graph.states or not stand_ins.returned_state(graph, first_call):
            return
        calls = self._data.to_calls(name, self._data.batches[name])
        if not (pairs := stand_ins.returned_state(graph, calls)):
            return
        if fed := stand_ins.with_state_fed_back(graph, calls, pairs):
            tensors = [port for port in ports if port.type]
            names = " and ".join(f"`{tensors[index].name}`" for index in sorted(pairs))
            mend = Mend(
                f"Calibration also feeds the model's results back as {names}",
                "the calibration data has only zeros there",
            )
            batches = [*self._data.batches[name], *(model_inputs(ports, call) for call in fed)]
            self._calibrate_on(name, batches, mend)

    def _calibrate_on(self, name: str, batches: list[object], mend: Mend) -> None:
        self._data.batches = {**self._data.batches, name: batches}
        self._plan = self._plan.with_mend(mend, calibration=self._data.batches)
