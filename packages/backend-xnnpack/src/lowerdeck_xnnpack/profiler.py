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
from lowerdeck.backend.flatbuffer import STRING, U64, Table, Vector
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
    instruction=None,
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
        for step, (inner, seconds) in zip(steps, _calls(_typical_run(dump)), strict=True)
        for entry in _attribute(kinds[id(step)], inner, seconds)
    ]


def _typical_run(dump: bytes) -> list[Event]:
    """Return each event with its mean time over the faster half of the runs.

    One run would not do, since XNNPACK times its operators only in whole microseconds.
    """
    runs = [
        [
            (event["name"] or event["delegate_name"], (event["end"] - event["start"]) / 1e9)
            for each in run["events"]
            if (event := each["profile"])
        ]
        for run in flatbuffer.read(_DUMP, dump[_SIZE_PREFIX_BYTES:])["runs"]
        if run["name"] == "Execute"
    ]
    # The last event is the whole call.
    faster = sorted(runs, key=lambda run: run[-1][1])[: (len(runs) + 1) // 2]
    return [
        (alike[0][0], statistics.fmean(seconds for _, seconds in alike))
        for alike in zip(*faster, strict=True)
    ]


def _calls(events: Sequence[Event]) -> Iterator[tuple[list[Event], float]]:
    """Yield, for each instruction, the events inside it and its total time."""
    inner: list[Event] = []
    for name, seconds in events:
        if name in _CALLS:
            yield inner, seconds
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
