"""How much of PyTorch compiles, on an evenly spaced sample of the cases of `./dev opinfo`."""

import itertools

from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings
from suites import opinfo, outcomes
from suites.flows import PEER, judge

_EVERY = 11
"""The sampling step. It is coprime to the samples per operator, so that it takes all kinds."""
_SHARDS = 4
_FLOWS = (*opinfo.FLOWS, PEER)


def run(settings: Settings) -> Results:
    shards = in_parallel(_judge_shard, range(_SHARDS), "Compiling OpInfo samples")
    results = list(itertools.chain.from_iterable(shards.values()))
    by_flow = {flow: [each for each in results if each.flow == flow] for flow in _FLOWS}
    ours, peer = (outcomes.share(by_flow[x], outcomes.Outcome.WHOLE) for x in ("xnnpack", PEER))
    headline = (
        f"Of {len(by_flow[PEER])} samples from PyTorch's own operator tests, {ours:.0%} run wholly "
        f"in XNNPACK, against {peer:.0%} with ExecuTorch's compiler."
    )
    table = outcomes.summary(f"Every {_EVERY}th OpInfo sample", results)
    return Results([table], headline=headline)


def _judge_shard(shard: int) -> list[outcomes.Result]:
    cases = itertools.islice(opinfo.cases(), shard * _EVERY, None, _SHARDS * _EVERY)
    return [result for case in cases for result in judge(case, _FLOWS)]
