"""Quantized models on XNNPACK, from Lowerdeck and ExecuTorch, with the same calibration data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from benchmarks.builds import COMPILE_RATIO_TARGET, Build, build
from benchmarks.latency import Comparison, load_pte, time_files
from benchmarks.processes import in_parallel
from benchmarks.quantized_flows import calibration_batches, quantized_flows
from benchmarks.suite import Results, Settings, Table, at_least, at_most, megabytes
from benchmarks.workloads import saved_workload
from lowerdeck.verification import relative_error
from models import zoo

_SPEED_UP_TARGETS = {
    ("minilm", "dynamic-int8"): 2.4,
    ("llama_50m", "dynamic-int8"): 3.0,
    **{(name, "int8"): 1.0 for name in ("ds_cnn", "resnet8", "wake_words")},
    **{(name, "int8"): 1.05 for name in ("resnet18", "mobilenet_v2", "mobilenet_v3_small")},
}
# The error is measured on new inputs, until there are this many output elements or calls.
_TEST_ELEMENTS, _MAX_TEST_CALLS = 200_000, 256


@dataclass(frozen=True)
class _File:
    build: Build
    error: float


def run(settings: Settings) -> Results:
    jobs = [(name, "int8") for name in settings.models]
    jobs += [job for job in _SPEED_UP_TARGETS if job not in jobs and job[0] in settings.models]
    files = in_parallel(functools.partial(_build_both, settings), jobs, "Quantizing")
    comparisons = {
        job: Comparison([each.build.path for each in pair], saved_workload(job[0], settings.folder))
        for job, pair in files.items()
    }
    rows, targets = [], []
    for job, (our_timing, peer_timing) in time_files(comparisons, 1, settings.seconds).items():
        label, (ours, peer) = ", ".join(job), files[job]
        speed_up = our_timing.speed_up_over(peer_timing)
        our_seconds, peer_seconds = ours.build.compile_seconds, peer.build.compile_seconds
        rows.append(
            {
                "Model": label,
                "Latency, ms": f"{our_timing.milliseconds} / {peer_timing.milliseconds}",
                "Speed-up": f"{speed_up:.2f}",
                "Compile, s": f"{our_seconds:.2f} / {peer_seconds:.1f}",
                "File, MB": " / ".join(megabytes(x.build.path.stat().st_size) for x in files[job]),
            }
        )
        if job in _SPEED_UP_TARGETS:
            targets.append(at_least(f"{label}: speed-up", speed_up, _SPEED_UP_TARGETS[job]))
        compile_ratio = peer_seconds / our_seconds
        targets += [
            at_most(f"{label}: error over ExecuTorch's", ours.error / peer.error, 1),
            at_least(f"{label}: compile speed-up", compile_ratio, COMPILE_RATIO_TARGET),
        ]
    return Results([Table("Quantized models on 1 thread (Lowerdeck / ExecuTorch)", rows)], targets)


def _build_both(settings: Settings, job: tuple[str, str]) -> list[_File]:
    """Return Lowerdeck's file and ExecuTorch's for a model and a scheme."""
    name, scheme = job
    ours, peer = quantized_flows(scheme, calibration_batches(zoo.load(name)[1]))
    builds = build(ours, name, settings.folder), build(peer, name, settings.peer_folder)
    return list(map(_File, builds, _errors(name, [each.path for each in builds])))


def _errors(name: str, files: Sequence[Path]) -> list[float]:
    """Return each file's relative L2 error over many calls, since that of one call is noisy."""
    _use_one_runtime_thread()
    model, make_inputs = zoo.load(name)
    torch.manual_seed(2)
    binders = list(map(load_pte, files))
    collected: list[list[torch.Tensor]] = [[] for _ in range(len(files) + 1)]
    for _ in range(_MAX_TEST_CALLS):
        inputs = make_inputs()
        expected = pytree.tree_leaves(model(*inputs))
        results = [expected, *(bind(inputs)()[-len(expected) :] for bind in binders)]
        for so_far, outputs in zip(collected, results, strict=True):
            so_far.append(torch.cat([output.flatten() for output in outputs]))
        if sum(map(len, collected[0])) >= _TEST_ELEMENTS:
            break
    exact, *others = map(torch.cat, collected)
    return [relative_error(other, exact) for other in others]


@functools.cache
def _use_one_runtime_thread() -> None:
    """Shrink the runtime's thread pool. That is safe only before the process loads a model."""
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)
