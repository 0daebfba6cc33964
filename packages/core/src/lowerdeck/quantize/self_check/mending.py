"""Checks the result of quantization, and mends a broken one or refuses it.

The mends are tried from the cheapest to the dearest: the precautions for known weak spots, other
ranges, and then more precision for the fewest layers. Each try quantizes the model again.
"""

import functools
import math
from collections.abc import Sequence

from lowerdeck.backend import Floats, Scheme
from lowerdeck.quantize.quality.replay import head
from lowerdeck.quantize.quality.verdict import judge
from lowerdeck.quantize.search import Layer, Outcome, fewest, worst_first
from lowerdeck.quantize.selection import is_layer
from lowerdeck.quantize.self_check import refusals, weak_spots
from lowerdeck.quantize.self_check.checking import GOOD_ENOUGH, Check, Finding
from lowerdeck.quantize.self_check.judged_data import ARITHMETIC_OF_A_NODE, JudgedData
from lowerdeck.quantize.self_check.precautions import Precautions
from lowerdeck.quantize.self_check.raising import node_keys, precision_name
from lowerdeck.quantize.self_check.streams import error_may_build_up
from lowerdeck.quantize.summary import Mend, SelfCheck
from lowerdeck.quantize.trials import Attempt, Plan, Trial

_GOAL = 0.05
"""The error, relative to an output's variation, that a mend aims for."""
_MOST_LAYERS_IN_HEAD = 4
_BROKEN_BELOW_8_BITS = 0.75
"""Whoever asks for 4-bit weights accepts a large error, so only one above this is mended."""


def check_and_mend(first: Trial, attempt: Attempt) -> tuple[Trial, SelfCheck | None]:
    """Return a trial whose result works and the check's figures, or raise if there is none."""
    return _Mender(first, attempt).run()


class _Mender:
    def __init__(self, first: Trial, attempt: Attempt) -> None:
        self._trial, self._attempt, self._data = first, attempt, JudgedData(first)
        self._schemes = first.quantizer.schemes
        self._is_static = self._schemes.default.activations is not None
        self._floats = self._schemes.default.policy.floats
        # With `strict`, no mend may move an operator off the target.
        self._may_use_float = self._floats is Floats.NATIVE or (
            self._floats is Floats.FALLBACK and not first.compilation.strict
        )

    def run(self) -> tuple[Trial, SelfCheck | None]:
        data = self._data
        if self._is_static:
            refusals.refuse_zeros(data)
        check = data.quick_check()
        if self._is_static and data.batches:
            plan = Precautions(data, self._may_use_float).plan(check)
            if plan is not self._trial.plan:
                self._trial, check = self._attempt(plan), data.quick_check()
        finding = check.worst(self._trial, holds_out=True)
        if self._is_broken(finding) or self._is_poor(finding) or self._may_drift(check):
            # A few calls can look bad by chance, and a stream can start well.
            check = data.thorough_check()
            finding = check.worst(self._trial, holds_out=True)
        if finding and self._is_broken(finding):
            finding = self._leave_headroom(check, finding)
        if finding and (self._is_broken(finding) or self._is_poor(finding)):
            finding = self._mend(check, finding)
        held_out = data.held_out(check) if self._is_static else 0
        return self._trial, SelfCheck(check.calls, finding.error, held_out) if finding else None

    def _is_broken(self, finding: Finding | None) -> bool:
        if finding is None or finding.verdict.ok:
            return False
        return self._schemes.default.weights[0].width >= 8 or finding.error > _BROKEN_BELOW_8_BITS

    def _is_poor(self, finding: Finding | None) -> bool:
        return self._is_static and finding is not None and finding.is_poor

    def _may_drift(self, check: Check) -> bool:
        data = self._data
        return data.has_state and error_may_build_up(data.first, check, data.stream_length)

    def _leave_headroom(self, check: Check, held_out: Finding) -> Finding | None:
        """Widen the ranges, if the trial fails only under those without the held-out batches."""
        if self._is_broken(finding := check.worst(self._trial)):
            return finding
        why = f"the last batches exceed the ranges of the others, which breaks {held_out}"
        mend = Mend("The ranges leave as much room again as the last batches added", why)
        return self._adopt(self._trial.plan.with_mend(mend).adjusted(headroom=True), check)

    def _mend(self, check: Check, finding: Finding) -> Finding | None:
        """Mend a broken or poor trial. A broken one that nothing mends is refused."""
        is_broken, before = self._is_broken(finding), self._trial
        why = f"quantization {'broke' if is_broken else 'harmed'} {finding}"
        if not is_broken and not finding.is_on_example:
            return self._raise_head(check, finding, why)
        if self._is_static and finding.is_on_example:
            if is_broken:
                refusals.refuse_other_units(self._data, finding)
            if _is_good(found := self._adopt(self._covering_examples(why), check)):
                return found
        plan = self._trial.plan
        if self._is_static and plan.options.ranges == "mse":
            trial = self._attempt(plan.with_mend(Mend("No range is clipped", why), ranges="minmax"))
            if _is_good(found := check.worst(trial)):
                self._trial = trial
                return found
        ranked = self._worst_first(check, finding)
        if best := self._raise_fewest(check, self._raisable(ranked), why):
            self._trial = best.trial
            return check.worst(best.trial)
        if is_broken:
            raise refusals.unmendable(self._data, finding, ranked)
        self._trial = before
        return finding

    def _raise_head(self, check: Check, finding: Finding, why: str) -> Finding | None:
        """Raise the last layers before an output, if that halves its error."""
        simulation = self._trial.simulations[finding.method]
        names = [port.name for port in simulation.outputs if port.type]
        last = head(simulation.graph.outputs[names.index(finding.output)])
        nodes = [
            x for x in last if x in simulation.recipes and not self._schemes.is_named_by_user(x)
        ]
        if nodes and self._schemes.finer and sum(map(is_layer, nodes)) <= _MOST_LAYERS_IN_HEAD:
            outcome = self._raise(check, why, self._schemes.finer[0], [nodes[::-1]], 1)
            if outcome.error <= finding.error / 2:
                self._trial = outcome.trial
                return check.worst(outcome.trial)
        return finding

    def _adopt(self, plan: Plan, check: Check) -> Finding | None:
        self._trial = self._attempt(plan)
        return check.worst(self._trial)

    def _covering_examples(self, why: str) -> Plan:
        data = self._data
        calibration = {
            name: [data.first.examples[name], *batches] if name in data.examples else batches
            for name, batches in data.batches.items()
        }
        mend = Mend("The ranges cover the example too", why)
        return self._trial.plan.with_mend(mend, calibration=calibration)

    def _raise_fewest(self, check: Check, layers: Sequence[Layer], why: str) -> Outcome | None:
        """Give the fewest layers the cheapest precision that mends the result, if any does."""
        choices: list[Scheme | None] = [*self._schemes.finer, *[None] * self._may_use_float]
        working = []
        for scheme in choices if layers else ():
            raise_worst = functools.partial(self._raise, check, why, scheme, layers)
            if (with_all := raise_worst(len(layers))).error == math.inf:
                continue
            outcome = fewest(raise_worst, with_all, max(_GOAL, 1.2 * with_all.error))
            if scheme or not self._leaves_target(layers[: outcome.count]):
                working.append(outcome)
                if with_all.error <= GOOD_ENOUGH:
                    break
        return min(working, key=lambda outcome: outcome.error, default=None)

    def _raise(
        self, check: Check, why: str, scheme: Scheme | None, layers: Sequence[Layer], count: int
    ) -> Outcome:
        """Try the first layers under a scheme, or in float. A broken result has no finite error."""
        base, graphs = self._trial.plan, self._trial.float_graphs
        keys = {n: key for name, x in graphs.items() for n, key in node_keys(name, x).items()}
        name = scheme.name if scheme else "float"
        raised = {keys[node]: name for layer in layers[:count] for node in layer}
        raised |= {key: kept for key, kept in base.adjustments.raised.items() if kept == "float"}
        nodes = [layer[0] for layer in layers[:count]]
        mend = Mend.of(f"Raised to {precision_name(scheme)}", why, nodes)
        trial = self._attempt(base.with_mend(mend, raised))
        found = check.worst(trial)
        return Outcome(count, trial, found.error if found and found.verdict.ok else math.inf)

    def _leaves_target(self, in_float: Sequence[Layer]) -> bool:
        """Return whether these layers are most of a sizeable model, and floats run elsewhere."""
        moved = sum(node.arithmetic for layer in in_float for node in layer)
        whole = sum(node.arithmetic for graph in self._data.graphs.values() for node in graph)
        return self._floats is Floats.FALLBACK and moved > max(whole / 2, ARITHMETIC_OF_A_NODE)

    def _worst_first(self, check: Check, finding: Finding) -> list[Layer]:
        """Return the layers of all methods, first those that do the broken output most harm."""
        name = finding.method
        call = check.examples[name] if finding.is_on_example else check.batches[name][0]
        ranked = worst_first(
            self._trial.simulations[name],
            call,
            lambda node: node.origin.identity,
            lambda y, exact: judge([y], [exact]).error ** 2,
        )
        # Another method may be at fault, through the state that it writes, or be broken as well.
        others = (each for other, each in self._trial.simulations.items() if other != name)
        return [*ranked, *([node] for simulation in others for node in simulation.recipes)]

    def _raisable(self, ranked: Sequence[Layer]) -> list[Layer]:
        """Return the layers to raise, in order, without the nodes that the user has chosen for."""
        # One call cannot show the error that state gathers over many, so its update goes first.
        updates = [
            node
            for each in self._trial.simulations.values()
            for state in (each.graph.states if self._floats is not Floats.NATIVE else ())
            for node in weak_spots.state_loop(each.graph, state)
            if node in each.recipes and not is_layer(node)
        ]
        layers = (
            [node for node in layer if not self._schemes.is_named_by_user(node)]
            for layer in (updates, *ranked)
        )
        return list(filter(None, layers))


def _is_good(finding: Finding | None) -> bool:
    return finding is None or (finding.verdict.ok and finding.error <= GOOD_ENOUGH)
