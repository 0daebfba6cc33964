"""Predicts from a few calls whether the error in a model's state builds up over a long stream.

Most state soon forgets its errors, and a few calls then show all there is. Replaying the whole
stream takes longer than calibrating on it, so that is kept for state with a long memory.
"""

import torch

from lowerdeck.quantize.quality.measures import LIMIT, rms
from lowerdeck.quantize.quality.replay import replay
from lowerdeck.quantize.self_check.checking import Check
from lowerdeck.quantize.trials import Trial

_NUDGE = 0.01
"""The share of its size by which state is moved, to see how much of that it remembers."""
_MOST_CALLS = 8


def error_may_build_up(first: Trial, check: Check, stream_length: int) -> bool:
    """Return whether the state's error after a check's calls may break a stream of this length.

    An element that keeps a share r of an error over those calls ends with at most 1 / (1 - r) times
    the error that they left in it.
    """
    calls = sum(map(len, check.batches.values()))
    if calls >= stream_length:
        return False
    for name, kept_per_call in _retention(first, check).items():
        exact, found = check.exact.state[name], check.latest.state.get(name)
        if found is None:
            return True
        repeats = (1 / (1 - kept_per_call**calls)).clamp(max=stream_length / calls)
        errors = (found - exact).nan_to_num(0, 0, 0) * repeats
        if rms(errors) > LIMIT / 3 * rms(exact.nan_to_num(0, 0, 0)):
            return True
    return False


def _retention(first: Trial, check: Check) -> dict[str, torch.Tensor]:
    """Return the share of a small change that each element of float state keeps in a call."""
    graphs, reached = first.float_graphs, check.exact.state
    states = {state for graph in graphs.values() for state in graph.states.values()}
    nudges = {
        name: _NUDGE * (rms(tensor.nan_to_num(0, 0, 0)) or 1.0)
        for name, tensor in reached.items()
        if tensor.is_floating_point() and tensor.numel()
    }
    start = {state: reached[state.name] for state in states if state.name in nudges}
    moved = {state: tensor + nudges[state.name] for state, tensor in start.items()}
    calls = {name: batches[:_MOST_CALLS] for name, batches in check.batches.items()}
    before, after = (replay(graphs, calls, state=each).state for each in (start, moved))
    count = sum(map(len, calls.values()))
    return {
        name: ((after[name] - before[name]).abs() / nudge).nan_to_num(0).clamp(max=1) ** (1 / count)
        for name, nudge in nudges.items()
    }
