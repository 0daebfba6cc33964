"""How much of PyTorch compiles, on an evenly spaced sample of the cases of `./dev opinfo`."""

import itertools

from benchmarks.processes import in_parallel
from benchmarks.suite import Results, Settings
from suites import opinfo, outcomes
from suites.flows import PEER, judge

_EVERY = 7
"""The sampling step. It is coprime to the samples per operator, so that it takes all kinds."""


def run(settings: Settings) -> Results:
    by_flow = in_parallel(_judge_sample, [*opinfo.FLOWS, PEER], "Compiling OpInfo samples")
    results = [result for each in by_flow.values() for result in each]
    ours, peer = (outcomes.share(by_flow[x], outcomes.Outcome.WHOLE) for x in ("xnnpack", PEER))
    headline = (
        f"Of {len(by_flow[PEER])} samples from PyTorch's own operator tests, {ours:.0%} run wholly "
        f"in XNNPACK, against {peer:.0%} with ExecuTorch's compiler."
    )
    table = outcomes.summary(f"Every {_EVERY}th OpInfo sample", results)
    return Results([table], headline=headline)


def _judge_sample(flow: str) -> list[outcomes.Result]:
    sample = itertools.islice(opinfo.cases(), None, None, _EVERY)
    return [result for case in sample for result in judge(case, [flow])]
