"""Instructions of one inference on Arm cores, counted under QEMU. These are counts, not times."""

import filecmp
import functools
import itertools
from collections.abc import Mapping, Sequence

import torch

import lowerdeck as ld
from benchmarks import architectures
from benchmarks.builds import build
from benchmarks.flows import EXECUTORCH
from benchmarks.processes import in_parallel
from benchmarks.quantized_flows import calibration_batches, quantized_flows
from benchmarks.suite import Results, Row, Settings, Table, at_least, at_most
from models.llama import Llama, decode_step
from phone.counting import DOT_PRODUCT, I8MM, Core, Count, CountingPhone

PAGE_MODELS = ("ds_cnn", "resnet8", "wake_words", "rnnt", "resnet18")
_RATIO_TARGET = 1.02
"""The most instructions that a file may take, over those of the file that it is compared with."""
_CORES = (DOT_PRODUCT, I8MM)
_FLOAT = "float32"
_SCHEMES = (_FLOAT, "int8", "dynamic-int8")
_TUNINGS = {"default": {}, "tuned": {"tune_for": "arm"}}
_TITLE = "Millions of instructions a call, not times"

_Counts = Mapping[Core, Sequence[Count]]
"""For each core, the counts of Lowerdeck's file with each tuning, and then of ExecuTorch's."""


def run(settings: Settings, schemes: Sequence[str] = _SCHEMES) -> Results:
    """Count the zoo's models beside ExecuTorch's files."""
    jobs = list(itertools.product(settings.models, schemes))
    counted = in_parallel(functools.partial(_count_files, settings, True), jobs, "Counting")
    targets = []
    for (name, scheme), counts in counted.items():
        for core, (*ours, peer) in counts.items():
            label = f"{name}, {scheme}, {core.name}"
            for tuning, count in zip(_TUNINGS, ours, strict=True):
                ratio = count.instructions / peer.instructions
                targets.append(at_most(f"{label}: {tuning} over ExecuTorch", ratio, _RATIO_TARGET))
            if scheme != _FLOAT:
                # A matrix of one row takes the dot-product kernel on a core with i8mm too.
                products = min(each.dot_products + each.matrix_products for each in ours)
                targets.append(at_least(f"{label}: SDOT and SMMLA instructions", products, 1))
    rows = [_row(", ".join(job), counts) for job, counts in counted.items()]
    return Results([Table(f"{_TITLE} (default / tuned for Arm / ExecuTorch)", rows)], targets)


def run_for_page(settings: Settings) -> Results:
    """Count as `run` does, but without `dynamic-int8`, which ExecuTorch takes long to compile."""
    return run(settings, _SCHEMES[:2])


def run_published(settings: Settings) -> Results:
    """Count torchvision's and timm's float models, by default and tuned."""
    jobs = [(name, _FLOAT) for name in architectures.PUBLISHED]
    counted = in_parallel(functools.partial(_count_files, settings, False), jobs, "Counting")
    targets = [
        at_most(
            f"{name}, {core.name}: tuned over default",
            tuned.instructions / default.instructions,
            _RATIO_TARGET,
        )
        for (name, _), counts in counted.items()
        for core, (default, tuned) in counts.items()
    ]
    rows = [_row(name, counts) for (name, _), counts in counted.items()]
    return Results([Table(f"{_TITLE} (default / tuned for Arm)", rows)], targets)


def _row(label: str, counts: _Counts) -> Row:
    cells = {
        core.name: " / ".join(f"{each.instructions / 1e6:.4g}" for each in files)
        for core, files in counts.items()
    }
    return {"Model": label, **cells}


def _count_files(settings: Settings, with_peer: bool, job: tuple[str, str]) -> _Counts:
    """Compile a model in a scheme, and count each of its files on each core."""
    name, scheme = job
    model, make_inputs = architectures.load(name)
    inputs = make_inputs()
    if isinstance(model, Llama):
        inputs = decode_step(model.config, model.config.context // 2)
    exported = torch.export.export(model, inputs)
    quantize, peer = None, EXECUTORCH
    if scheme != _FLOAT:
        batches = calibration_batches(make_inputs)
        quantize, peer = ld.Quantize(scheme, batches), quantized_flows(scheme, batches)[1]
    files = [settings.folder / f"{name}.{scheme}.{tuning}.pte" for tuning in _TUNINGS]
    for path, options in zip(files, _TUNINGS.values(), strict=True):
        ld.compile(exported, target="xnnpack", quantize=quantize, options=options).save(path)
    if filecmp.cmp(files[0], files[1], shallow=False):
        files[1] = files[0]
    if with_peer:
        files.append(build(peer, name, settings.peer_folder).path)
    counts = {}
    for core in _CORES:
        with CountingPhone(core) as phone:
            by_file = {path: phone.count(path, inputs) for path in dict.fromkeys(files)}
        counts[core] = [by_file[path] for path in files]
    return counts
