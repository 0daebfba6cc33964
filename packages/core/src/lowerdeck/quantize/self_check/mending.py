"""Checks the result of quantization, and mends a broken one or refuses it.

The mends are tried from the cheapest to the dearest: the known weak spots of the graph, other
ranges, and then more precision for the fewest layers. Each try quantizes the model again.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from lowerdeck.backend import Floats, Target
from lowerdeck.ir import Node, Value
from lowerdeck.quantize.calibration.observations import (
    LATE_BATCHES,
)
from lowerdeck.quantize.layer_schemes import LayerSchemes
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.quality.verdict import judge
from lowerdeck.quantize.selection import is_layer
from lowerdeck.quantize.self_check import refusals, weak_spots
from lowerdeck.quantize.self_check.checking import Check, Finding, Trial
from lowerdeck.quantize.self_check.judged_data import ARITHMETIC_OF_A_NODE, MOST_WORK, JudgedData
from lowerdeck.quantize.self_check.raising import Raised, node_keys
from lowerdeck.quantize.summary import Mend, SelfCheck

_GOAL = 0.05
"""The error, relative to an output's variation, that a mend aims for."""
_GOOD_ENOUGH = 0.08
"""A cheaper scheme that reaches this error is preferred to float."""
_BROKEN_IN_4_BITS = 0.75
"""Whoever asks for 4-bit weights accepts a large error, so only one above this is mended."""
_MOST_GROUPS = 96
"""Ranking runs the graph once for each group of layers, so neighbours are grouped beyond this."""
_LATE_GROWTH = 2
"""Batches that widened no extreme by this factor have left the ranges much as they found them."""
_SLOWEST_IN_16_BITS = 2000
"""The longest time constant, in calls, with which 16-bit state comes within 3% of its goal."""
_FINER = {
    "int8": ("int16x8", "dynamic-int8"),
    "uint8": ("int16x8",),
    "dynamic-int4": ("dynamic-int8",),
}


@dataclass(frozen=True)
class Plan:
    """How to quantize a model: the options, and the mends that the compile has added to them."""

    options: Quantize
    raised: Raised = field(default_factory=dict)
    mends: Sequence[Mend] = ()

    def with_mend(self, mend: Mend, raised: Raised | None = None, **options: Any) -> "Plan":
        """Return this plan with one more mend, which raises nodes or changes options."""
        raised = {**self.raised, **(raised or {})}
        return Plan(replace(self.options, **options), raised, [*self.mends, mend])


def check_and_mend(
    options: Quantize, target: Target, first: Trial, attempt: Callable[[Plan], Trial], strict: bool
) -> tuple[Plan, SelfCheck | None]:
    """Return a plan whose result works and its figures, or raise if there is none.

    `first` is the result of `options` as they are, whose calibration must be `recorded`. With
    `strict`, no mend moves an operator off the target.
    """
    return _Mender(options, target, first, attempt, strict).run()


class _Mender:
    def __init__(
        self,
        options: Quantize,
        target: Target,
        first: Trial,
        attempt: Callable[[Plan], Trial],
        strict: bool,
    ) -> None:
        self._first, self._attempt, self._plan, self._trial = first, attempt, Plan(options), first
        self._schemes = LayerSchemes(target, options)
        self._is_static = self._schemes.default.activations is not None
        self._floats = self._schemes.default.policy.floats
        self._may_use_float = self._floats is Floats.NATIVE or (
            self._floats is Floats.FALLBACK and not strict
        )
        offered = {scheme.name for scheme in target.schemes}
        self._finer = [name for name in _FINER.get(options.scheme, ()) if name in offered][:1]
        self._data = JudgedData(options, first)

    def run(self) -> tuple[Plan, SelfCheck | None]:
        if self._is_static:
            refusals.refuse_zeros(self._data)
        check = self._data.quick_check()
        if any(any(weak_spots.unlike_concats(g, check.peaks)) for g in self._data.graphs.values()):
            self._keep_concats_apart(self._data.thorough_check().peaks)
        self._widen_slow_state()
        if self._plan.mends:
            self._trial = self._attempt(self._plan)
        finding = check.worst(self._trial)
        if self._is_broken(finding):
            # A few calls can look bad by chance.
            check = self._data.thorough_check()
            finding = check.worst(self._trial)
        if finding and self._is_broken(finding):
            finding = self._mend(check, finding)
        if finding is None:
            return self._plan, None
        return self._plan, SelfCheck(check.calls, finding.error, self._held_out_warning())

    def _is_broken(self, finding: Finding | None) -> bool:
        if finding is None or finding.verdict.ok:
            return False
        return self._plan.options.scheme != "dynamic-int4" or finding.error > _BROKEN_IN_4_BITS

    def _held_out_warning(self) -> str:
        """Judge the last batches under the ranges of the others, and return what fails, if any.

        If those batches hardly moved the ranges, the first check has already done as much.
        """
        if self._first.late_growth < _LATE_GROWTH or self._data.has_state or not self._data.batches:
            return ""
        if min(map(len, self._data.batches.values())) < 4 * LATE_BATCHES:
            return ""
        others = {name: batches[:-LATE_BATCHES] for name, batches in self._data.batches.items()}
        late = {
            name: self._data.to_calls(name, b[-LATE_BATCHES:])
            for name, b in self._data.batches.items()
        }
        options = replace(self._plan.options, calibration=others)
        finding = Check(self._first, late, {}).worst(
            self._attempt(replace(self._plan, options=options))
        )
        if not self._is_broken(finding):
            return ""
        return (
            f"Calibrated without its last {LATE_BATCHES} batches, the model fails on them, so new "
            "inputs may exceed its ranges too. Calibrate on more batches."
        )

    # Mends by construction

    def _raise(self, name: str, nodes: Iterable[Node], scheme: str) -> Raised:
        keys = node_keys(name, self._data.graphs[name])
        return {keys[node]: scheme for node in nodes if not self._schemes.is_named_by_user(node)}

    def _is_in_8_bits(self, name: str, node: Node) -> bool:
        recipe = self._first.simulations[name].recipes.get(node)
        is_narrow = recipe and recipe.result and recipe.result.width == 8
        return bool(is_narrow) and not self._schemes.is_named_by_user(node)

    def _keep_concats_apart(self, peaks: Mapping[Value, float]) -> None:
        scheme = "float" if self._may_use_float else next(iter(self._finer), None)
        has_8_bit_io = self._plan.options.io in ("int8", "uint8")
        for name, graph in self._data.graphs.items():
            for found in weak_spots.unlike_concats(graph, peaks):
                concat = found.nodes[0]
                is_pinned = has_8_bit_io and any(n.output in graph.outputs for n in found.nodes)
                if scheme and not is_pinned and self._is_in_8_bits(name, concat):
                    why = f"it joins tensors whose ranges differ {found.ratio:.0f} times"
                    mend = Mend.of(_raised_to(scheme), why, [concat])
                    self._plan = self._plan.with_mend(mend, self._raise(name, found.nodes, scheme))

    def _widen_slow_state(self) -> None:
        for name, graph in self._data.graphs.items():
            slow = list(weak_spots.slow_states(graph)) if self._is_static else []
            for found in slow if self._floats is not Floats.NATIVE else ():
                is_too_slow = found.time_constant > _SLOWEST_IN_16_BITS or not self._finer
                scheme = "float" if is_too_slow and self._may_use_float else "int16x8"
                raised = self._raise(name, found.nodes, scheme)
                if (
                    raised
                    and scheme in ("float", *self._finer)
                    and scheme != self._plan.options.scheme
                ):
                    what = f"`{found.name}` and its update are kept in {_type_name(scheme)}"
                    why = (
                        f"each call keeps {found.gain:.6g} of it, and rounding would lose the rest"
                    )
                    self._plan = self._plan.with_mend(Mend.of(what, why, found.nodes[-1:]), raised)
            if slow and len(slow) == len(graph.states) and len(self._data.graphs) == 1:
                self._let_state_settle(name, max(found.time_constant for found in slow))

    def _let_state_settle(self, name: str, time_constant: int) -> None:
        """Repeat a stream that ends before slow state has reached the values that it will hold."""
        batches = self._data.batches[name]
        calls = min(3 * time_constant, MOST_WORK / self._data.work(name))
        if len(batches) < calls / 2:
            repeats = math.ceil(calls / len(batches))
            why = f"the state takes about {3 * time_constant} calls to settle"
            mend = Mend(f"The calibration data is read {repeats} times", why)
            self._data.batches = {name: list(batches) * repeats}
            self._plan = self._plan.with_mend(mend, calibration=self._data.batches)

    # Mends of a result that is found broken

    def _mend(self, check: Check, finding: Finding) -> Finding | None:
        why = f"quantization broke {finding}"
        if finding.is_on_example and self._is_static:
            refusals.refuse_other_units(self._data, finding)
            covering = {
                name: [
                    *([self._first.examples[name]] if name in self._data.examples else []),
                    *batches,
                ]
                for name, batches in self._data.batches.items()
            }
            mend = Mend("The ranges cover the example too", why)
            self._plan = self._plan.with_mend(mend, calibration=covering)
            self._trial = self._attempt(self._plan)
            found = check.worst(self._trial)
            if not found or _reaches(found, _GOOD_ENOUGH):
                return found
        if self._is_static and self._plan.options.ranges == "mse":
            plan = self._plan.with_mend(Mend("No range is clipped", why), ranges="minmax")
            found = check.worst(self._attempt(plan))
            if found and _reaches(found, _GOOD_ENOUGH):
                self._plan = plan
                return found
        return self._raise_fewest(check, finding, why)

    def _raise_fewest(self, check: Check, finding: Finding, why: str) -> Finding:
        """Give the fewest layers the cheapest precision that mends the result."""
        name, base = finding.method, self._plan
        ranked = self._worst_first(check, finding)
        groups = self._raisable(name, ranked)
        keys = node_keys(name, self._trial.simulations[name].graph)

        def plan_for(scheme: str, count: int) -> Plan:
            raised = {keys[node]: scheme for group in groups[:count] for node in group}
            floated = {key: kept for key, kept in base.raised.items() if kept == "float"}
            nodes = [group[0] for group in groups[:count]]
            return base.with_mend(Mend.of(_raised_to(scheme), why, nodes), raised | floated)

        @functools.cache
        def result(scheme: str, count: int) -> Finding:
            return check.worst(self._attempt(plan_for(scheme, count))) or finding

        def fewest(scheme: str) -> int:
            goal = max(_GOAL, 1.2 * result(scheme, len(groups)).error)

            def is_enough(count: int) -> bool:
                return _reaches(result(scheme, count), goal)

            # Few layers are usually at fault, so the search starts with the small counts.
            most = 1
            while most < len(groups) and not is_enough(most):
                most *= 2
            counts = range(min(most, len(groups)))
            return bisect.bisect_left(
                counts, True, lo=min(most // 2 + 1, len(counts)), key=is_enough
            )

        working = []
        for scheme in [*self._finer, *["float"] * self._may_use_float] if groups else ():
            if (best := result(scheme, len(groups))).verdict.ok:
                count = fewest(scheme)
                if not self._leaves_target(name, scheme, groups[:count]):
                    working.append((scheme, count))
                    if best.error <= _GOOD_ENOUGH:
                        break
        if not working:
            raise refusals.unmendable(self._plan.options, self._schemes.default, finding, ranked)
        scheme, count = min(working, key=lambda each: result(*each).error)
        self._plan = plan_for(scheme, count)
        return result(scheme, count)

    def _leaves_target(self, name: str, scheme: str, groups: Sequence[Sequence[Node]]) -> bool:
        """Return whether a mend would move most of a sizeable model to the target's fallback."""
        moved = sum(node.arithmetic for group in groups for node in group)
        whole = sum(node.arithmetic for node in self._data.graphs[name])
        is_fallback = scheme == "float" and self._floats is Floats.FALLBACK
        return is_fallback and moved > max(whole / 2, ARITHMETIC_OF_A_NODE)

    def _worst_first(self, check: Check, finding: Finding) -> list[list[Node]]:
        """Return the quantized nodes of each call in the model, those that do most harm first."""
        name = finding.method
        simulation = self._trial.simulations[name]
        calls: dict[object, list[Node]] = {}
        for node in simulation.recipes:
            calls.setdefault(node.origin.identity, []).append(node)
        layers = list(calls.values())
        size = len(layers) // _MOST_GROUPS + 1
        groups = [
            [node for layer in layers[start : start + size] for node in layer]
            for start in range(0, len(layers), size)
        ]
        call = check.examples[name] if finding.is_on_example else check.batches[name][0]
        harms = simulation.output_noise(
            call, groups, lambda y, exact: judge([y], [exact]).error ** 2
        )
        order = sorted(range(len(groups)), key=lambda index: -harms[index])
        return [groups[index] for index in order]

    def _raisable(self, name: str, ranked: Sequence[Sequence[Node]]) -> list[list[Node]]:
        """Return the groups to raise, in order, without the nodes that the user has chosen for."""
        simulation = self._trial.simulations[name]
        # One call cannot show the error that state gathers over many, so its update goes first.
        updates = [
            node
            for state in (simulation.graph.states if self._floats is not Floats.NATIVE else ())
            for node in weak_spots.state_loop(simulation.graph, state)
            if node in simulation.recipes and not is_layer(node)
        ]
        groups = (
            [node for node in group if not self._schemes.is_named_by_user(node)]
            for group in (updates, *ranked)
        )
        return list(filter(None, groups))


def _reaches(finding: Finding, goal: float) -> bool:
    return finding.verdict.ok and finding.error <= goal


def _type_name(scheme: str) -> str:
    return "16 bits" if scheme == "int16x8" else scheme


def _raised_to(scheme: str) -> str:
    return f"Raised to {_type_name(scheme)}"
