"""Finds the state that a method meets when an application calls several methods alternately.

Calibration runs all batches of one method, and then all of the next. A method that reads what
another writes would so meet only the initial or the final state, and get its ranges from that.
"""

import contextlib
import itertools
from collections.abc import Mapping

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Method, Module, State, run_graph
from lowerdeck.quantize.calibration.batches import Batches, checked_batch, graph_inputs

CallInState = tuple[list[torch.Tensor], dict[State, torch.Tensor]]
"""The inputs of a call, and the state that it starts from."""

_MOST_ROUNDS, _KEPT_ROUNDS = 256, 16
_MOST_STATE_BYTES = 4 << 20
"""Larger state is a cache, which holds the same kind of numbers in whatever order it is filled."""


def alternating_calls(
    module: Module, calibration: Mapping[str, Batches]
) -> dict[str, list[CallInState]]:
    """Call the methods that have state in turn, and return some calls of each with their state."""
    methods = {
        name: x for name, x in module.methods.items() if x.graph.states and name in calibration
    }
    if len(methods) < 2 or sum(x.initial.nbytes for x in module.states) > _MOST_STATE_BYTES:
        return {}
    batches = {name: list(itertools.islice(calibration[name], _MOST_ROUNDS)) for name in methods}
    rounds = max(map(len, batches.values()))
    found: dict[str, list[CallInState]] = {name: [] for name in methods}
    state: dict[State, torch.Tensor] = {}
    # The model need not allow this order. Calibration itself reports a batch that cannot be used.
    with contextlib.suppress(LowerdeckError, IndexError, RuntimeError):
        for number, (name, method) in itertools.product(range(rounds), methods.items()):
            own = batches[name]
            if not own or (number >= len(own) and _writes_state(method)):
                continue
            batch, before = checked_batch(method.inputs, own[number % len(own)]), dict(state)
            run_graph(method.graph, graph_inputs(method.inputs, batch), state)
            if number % (rounds // _KEPT_ROUNDS + 1) == 0:
                found[name].append((graph_inputs(method.inputs, batch), before))
    return found


def _writes_state(method: Method) -> bool:
    updates = method.graph.updates
    return any(updates.get(value, value) is not value for value in method.graph.states)
