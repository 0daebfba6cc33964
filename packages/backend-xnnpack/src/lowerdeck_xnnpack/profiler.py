"""Times each layer of a model, from the event dump that the stock runtime writes."""

import difflib
import re
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lowerdeck.backend import Compilation, LayerTime, Remote, Step, flatbuffer
from lowerdeck.backend.flatbuffer import I32, STRING, U64, Table, Vector
from lowerdeck.ir import Node, Origin
from lowerdeck.pte import DataSegments, PteFile, region_of
from lowerdeck_xnnpack import emitter, runtime

_SECONDS = 1.0
_LEAST_RUNS, _MOST_RUNS = 3, 40
_SIZE_PREFIX_BYTES = 4
_CALLS = ("DELEGATE_CALL", "OPERATOR_CALL")
_JUMP = "JF_CALL"

_BOUNDARY, _OVERHEAD = Origin("inputs, outputs and state"), Origin("the runtime itself")

_EVENT = Table(
    name=STRING,
    chain=None,
    instruction=I32,
    delegate_number=None,
    delegate_name=STRING,
    metadata=None,
    start=U64,
    end=U64,
)
_RUN = Table(name=STRING, input=None, allocators=None, events=Vector(Table(profile=_EVENT)))
_DUMP = Table(version=None, runs=Vector(_RUN))

# Maps XNNPACK's operator names and the schema's node names to common ones. All convolutions map
# to the fully connected operator, since XNNPACK runs a 1x1 convolution as one.
_KINDS = {
    "conv": "fullyconnected",
    "convolution": "fullyconnected",
    "depthwiseconv": "fullyconnected",
    "deconvolution": "convtranspose",
    "averagepooling": "averagepool",
    "maxpooling": "maxpool",
    "argmaxpooling": "argmaxpool",
    "mean": "globalaveragepool",
    "constantpad": "pad",
    "staticreshape": "reshape",
    "batchmatrixmultiply": "batchmatmul",
    "copy": "concat",
    "sine": "sin",
    "cosine": "cos",
}

Event = tuple[str, float]
"""The name of an event, and its duration in seconds."""
Call = tuple[int, list[Event], float]
"""The index of an instruction that ran, the events inside it, and its total time."""


class _Recorder:
    """A program that is loaded with event tracing, in the worker process."""

    def __init__(self, file: PteFile) -> None:
        self._program, self._methods = runtime.load(file, enable_etdump=True)

    def record(self, name: str, inputs: list[Any]) -> bytes:
        """Run a method repeatedly, and return the runtime's event dump."""
        deadline = time.perf_counter() + _SECONDS
        for run in range(1, _MOST_RUNS + 1):
            self._methods[name](inputs)
            if run >= _LEAST_RUNS and time.perf_counter() > deadline:
                break
        with tempfile.TemporaryDirectory() as folder:
            self._program.write_etdump_result_to_file(f"{folder}/dump")
            return Path(folder, "dump").read_bytes()


def profile(
    path: Path, compilation: Compilation, method: str, inputs: Sequence[Any]
) -> list[LayerTime]:
    """Run a method of a saved compilation, and return the time of each operator."""
    assert compilation.artifact
    runtime.require_installed()
    file = PteFile.open(path)
    dump = Remote(_Recorder, file).call("record", method, file.lay_out(method, inputs))
    steps = compilation.artifact.calls[method]
    kinds = {id(step): _kinds_of(step, compilation) for step in {id(s): s for s in steps}.values()}
    return [
        entry
        for instruction, inner, seconds in typical_calls(dump)
        for entry in _attribute(kinds[id(steps[instruction])], inner, seconds)
    ]


def typical_calls(dump: bytes) -> list[Call]:
    """Return each kernel or delegate call of a typical run, from the runtime's event dump."""
    return list(_calls(_typical_run(dump)))


def _typical_run(dump: bytes) -> list[tuple[int, str, float]]:
    """Return each event's instruction, name and mean time over the faster half of the runs.

    One run would not do, since XNNPACK times its operators only in whole microseconds.
    """
    runs = [
        [
            (
                event["instruction"],
                event["name"] or event["delegate_name"],
                (event["end"] - event["start"]) / 1e9,
            )
            for each in run["events"]
            if (event := each["profile"])
        ]
        for run in flatbuffer.read(_DUMP, dump[_SIZE_PREFIX_BYTES:])["runs"]
        if run["name"] == "Execute"
    ]
    # State may steer the runs along different paths, and only those along one can be averaged.
    runs = [run for run in runs if [e[:2] for e in run] == [e[:2] for e in runs[-1]]]
    # The last event is the whole call.
    faster = sorted(runs, key=lambda run: run[-1][2])[: (len(runs) + 1) // 2]
    return [
        (alike[0][0], alike[0][1], statistics.fmean(seconds for *_, seconds in alike))
        for alike in zip(*faster, strict=True)
    ]


def _calls(events: Sequence[tuple[int, str, float]]) -> Iterator[Call]:
    """Yield each kernel or delegate call of a run. Jumps make a run skip or repeat some."""
    inner: list[Event] = []
    for instruction, name, seconds in events:
        if name in _CALLS:
            yield instruction, inner, seconds
            inner = []
        elif name != _JUMP:
            inner.append((name, seconds))


def _kinds_of(step: Step | None, compilation: Compilation) -> list[tuple[str, Origin]]:
    """Return the kind and origin of each XNNPACK node of a step, or the origin of a kernel call."""
    if step is None:
        return [("", _BOUNDARY)]
    if region := region_of(step):
        return emitter.emit(region, compilation.lowerings, DataSegments()).kinds
    assert isinstance(step, Node)
    return [("", step.origin)]


def _attribute(
    nodes: Sequence[tuple[str, Origin]], events: Sequence[Event], seconds: float
) -> Iterator[LayerTime]:
    """Attribute the time of an instruction's events to its nodes.

    The dump names only the kind of each operator, and XNNPACK drops and adds a few. So the two
    sequences are aligned, and an operator with no match is attributed to the next node.
    """
    emitted, traced = [_kind(kind) for kind, _ in nodes], [_kind(name) for name, _ in events]
    matcher = difflib.SequenceMatcher(a=emitted, b=traced, autojunk=False)
    for _, first, last, start, stop in matcher.get_opcodes():
        for offset, (name, spent) in enumerate(events[start:stop]):
            index = min(first + offset, max(last - 1, first), len(nodes) - 1)
            label = re.sub(r"^native_call_| \(.*| #.*", "", name)
            yield LayerTime(nodes[index][1], [label], spent)
    yield LayerTime(_OVERHEAD, [], max(seconds - sum(spent for _, spent in events), 0))


def _kind(name: str) -> str:
    plain = re.sub(r"[(#].*|[^a-z]", "", name.lower())
    return _KINDS.get(plain, plain)
