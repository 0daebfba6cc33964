"""Quantized models on XNNPACK, by us and by ExecuTorch, at equal scheme and calibration data."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

from benchmarks.builds import Build, build
from benchmarks.latency import Race, latency_row, run_races
from benchmarks.processes import in_fresh_process
from benchmarks.quantized_flows import quantized_flows
from benchmarks.suite import Settings, Table, at_least, at_most, megabytes, with_progress
from benchmarks.workloads import Workload
from lowerdeck.verification import relative_error
from models import zoo

_SMALL_CNNS = ("ds_cnn", "resnet8", "wake_words")
_SPEED_UP_TARGETS = {
    ("minilm", "dynamic-int8"): 2.4,
    ("llama_50m", "dynamic-int8"): 3.0,
    **{(name, "int8"): 1.0 for name in _SMALL_CNNS},
    **{(name, "int8"): 1.05 for name in ("resnet18", "mobilenet_v2", "mobilenet_v3_small")},
}
_COMPILE_RATIO_TARGET = 10
_CALIBRATION_BATCHES = 8
# An error is taken over fresh inputs, until this many results or calls.
_TEST_ELEMENTS, _MOST_TEST_CALLS = 200_000, 256


def run(settings: Settings) -> Iterator[Table]:
    jobs = [(name, "int8") for name in settings.models]
    jobs += [job for job in _SPEED_UP_TARGETS if job not in jobs and job[0] in settings.models]
    labelled = {", ".join(job): job for job in jobs}
    builds, races = {}, {}
    for label in with_progress(list(labelled), "Quantizing"):
        name, scheme = labelled[label]
        make_inputs = zoo.load(name)[1]
        torch.manual_seed(1)
        ours, peer = quantized_flows(scheme, [make_inputs() for _ in range(_CALIBRATION_BATCHES)])
        builds[label] = (
            build(ours, name, settings.folder),
            build(peer, name, settings.peer_cache or settings.folder),
        )
        workload = Workload.of(name).save(settings.folder / f"{name}.workload")
        races[label] = Race([each.path for each in builds[label]], workload)

    errors = in_fresh_process(
        _all_errors, {label: (labelled[label][0], race.files) for label, race in races.items()}
    )
    yield Table(
        "Quantized: error against float PyTorch",
        [_error_row(label, *pair) for label, pair in errors.items()],
    )
    results = run_races(races, 1, settings.seconds)
    yield Table(
        "Quantized: latency on 1 thread",
        [
            latency_row(label, _SPEED_UP_TARGETS.get(labelled[label]), *pair)
            for label, pair in results.items()
        ],
    )
    yield Table(
        "Quantized: compile time, with calibration",
        [_compile_row(label, *pair) for label, pair in builds.items()],
    )


def _all_errors(jobs: dict[str, tuple[str, Sequence[Path]]]) -> dict[str, list[float]]:
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(1)
    return {label: _errors(*jobs[label]) for label in with_progress(list(jobs), "Comparing")}


def _errors(name: str, files: Sequence[Path]) -> list[float]:
    """Each file's relative L2 error over all outputs of many calls, as one call's is noisy."""
    from executorch.extension.pybindings import portable_lib

    model, make_inputs = zoo.load(name)
    torch.manual_seed(2)
    programs = [portable_lib._load_program(str(path)) for path in files]
    methods = [program.load_method("forward") for program in programs]
    collected: list[list[torch.Tensor]] = [[] for _ in range(len(files) + 1)]
    for _ in range(_MOST_TEST_CALLS):
        inputs = make_inputs()
        expected = pytree.tree_leaves(model(*inputs))
        results = [expected, *(method(list(inputs))[-len(expected) :] for method in methods)]
        for pieces, outputs in zip(collected, results, strict=True):
            pieces.append(torch.cat([output.flatten() for output in outputs]))
        if sum(map(len, collected[0])) >= _TEST_ELEMENTS:
            break
    exact, *others = map(torch.cat, collected)
    return [relative_error(other, exact) for other in others]


def _error_row(label: str, ours: float, peer: float) -> dict[str, str]:
    return {
        "Model": label,
        "Ours": f"{ours:.4f}",
        "ExecuTorch": f"{peer:.4f}",
        "Ratio": f"{ours / peer:.2f}",
        "Target": at_most(ours / peer, 1),
    }


def _compile_row(label: str, ours: Build, peer: Build) -> dict[str, str]:
    ratio = peer.compile_seconds / ours.compile_seconds
    return {
        "Model": label,
        "Ours, s": f"{ours.compile_seconds:.2f}",
        "ExecuTorch, s": f"{peer.compile_seconds:.1f}",
        "Ratio": f"{ratio:.0f}",
        "Target": at_least(ratio, _COMPILE_RATIO_TARGET),
        "Files, MB": " / ".join(megabytes(each.path.stat().st_size) for each in (ours, peer)),
    }
