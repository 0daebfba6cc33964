"""A language model from `lowerdeck pretrained` on the stock runtime, beside llama.cpp."""

import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
from torch import Tensor

from benchmarks import llama_cpp_nodes as nodes
from benchmarks import llama_cpp_peer as peer
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Row, Settings, Table, at_least, at_most, span
from benchmarks.timing import median_ratio, time_interleaved
from lowerdeck_xnnpack.runtime import set_threads

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_FORMATS = {"dynamic-int8": "Q8_0", "dynamic-int4": "Q4_0"}
_PROMPT, _WRITTEN = 128, 4
"""The tokens that one timed turn reads in a single call, or writes in a call for each."""
_DEPTHS = (1900, 128)
"""The tokens in the cache after the prompt. The most come first, so that it is filled only once."""
_CONTEXT, _LARGE_CONTEXT = 2048, 8192
_MOST_THREADS = 4
_LEAST_ROUNDS = 5
_SPINNING_SECONDS = 0.3
"""The idle threads of LLVM's OpenMP spin for 0.2 s, on the cores that the next file needs."""
_LEAST_CORRELATION = 0.8
"""The logits of two 4-bit files of one model agree this well, and those of a wrong GGUF do not."""
_MOST_COST_OF_CAPACITY = 1.05

Feed = Callable[[Sequence[int], int], Tensor]
"""A function that takes tokens and the first one's position, and scores the token after them."""


@dataclass(frozen=True)
class _Task:
    """The calls of one timed turn, each as its first position and its number of tokens."""

    name: str
    calls: Sequence[tuple[int, int]]

    def run(self, feed: Feed, text: Sequence[int]) -> Tensor:
        return [feed(text[start : start + count], start) for start, count in self.calls][-1]


@dataclass(frozen=True)
class _Race:
    """One task's tokens per second, and our speed-up over each build of the peer."""

    scheme: str
    task: str
    threads: int
    rates: Sequence[float]
    speed_ups: Mapping[str, float]

    def row(self) -> Row:
        return {
            "Scheme": f"{self.scheme} / {_FORMATS[self.scheme]}",
            "Task": self.task,
            "Threads": str(self.threads),
            "Tokens/s": " / ".join(f"{rate:.0f}" for rate in self.rates),
            **{f"Speed-up over {name}": f"{x:.2f}" for name, x in self.speed_ups.items()},
        }


def run(settings: Settings, times_capacity: bool = True) -> Results:
    builds = list(filter(None, [peer.conda_build(), peer.native_build()]))
    return in_fresh_process(_measure, builds, settings, times_capacity)


def _measure(builds: Sequence[peer.Build], settings: Settings, times_capacity: bool) -> Results:
    # These take seconds to load, so only the timing process imports them.
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from examples.language_model import CALIBRATION_TOPICS, text_of

    text = AutoTokenizer.from_pretrained(_MODEL)(text_of(CALIBRATION_TOPICS), verbose=False)[
        "input_ids"
    ]
    model, gguf = AutoModelForCausalLM.from_pretrained(_MODEL), settings.folder / "model.gguf"
    peer.write_gguf(model, gguf)
    servers = {build.name: peer.compile_server(build, settings.folder) for build in builds}
    files = {scheme: _compile(scheme, _CONTEXT, settings.folder) for scheme in _FORMATS}
    races: list[_Race] = []
    node_rows: list[Row] = []
    for scheme, path in files.items():
        sizes = peer.quantize(gguf, _FORMATS[scheme]), _CONTEXT, model.config.vocab_size
        with ExitStack() as stack:
            sessions = {
                name: stack.enter_context(peer.serve(server, *sizes))
                for name, server in servers.items()
            }
            for depth in _DEPTHS:
                races += _races(scheme, path, sessions, text, depth, settings.seconds)
                node_rows += _node_rows(scheme, path, sessions[builds[-1].name], text, depth)
    capacity = _cost_of_capacity(files["dynamic-int8"], text, settings) if times_capacity else {}
    return _results(builds, races, node_rows, capacity)


def _compile(scheme: str, context: int, folder: Path) -> Path:
    from lowerdeck_pretrained import compile_pretrained

    path = folder / f"language-model-{scheme}-{context}.pte"
    compiled = compile_pretrained(_MODEL, "xnnpack", quantize=scheme, context=context, verify=False)
    compiled.program.save(path)
    return path


def _load(path: Path) -> Feed:
    """Load a file with the C++ `Module` that the stock text runner uses, through its binding."""
    from executorch.extension.pybindings import portable_lib

    module = portable_lib._load_for_executorch(str(path))
    return lambda tokens, start: module.forward([torch.tensor([tokens]), torch.tensor([start])])[0]


def _peer_feed(session: peer.Session, threads: int) -> Feed:
    return lambda tokens, start: session.feed(tokens, start, threads)[0]


def _tasks(depth: int) -> list[_Task]:
    return [
        _Task(f"Read {_PROMPT}, up to {depth:,}", [(depth - _PROMPT, _PROMPT)]),
        _Task(f"Write after {depth:,}", [(depth + index, 1) for index in range(_WRITTEN)]),
    ]


def _fill(feed: Feed, text: Sequence[int], count: int) -> None:
    for start in range(0, count, _PROMPT):
        feed(text[start : min(start + _PROMPT, count)], start)


def _races(
    scheme: str,
    path: Path,
    sessions: Mapping[str, peer.Session],
    text: Sequence[int],
    depth: int,
    seconds: float,
) -> Iterator[_Race]:
    """Time both tasks at one depth, on one thread and on as many as there are cores, up to four."""
    most_threads = min(psutil.cpu_count(logical=False) or 1, _MOST_THREADS)
    for session in sessions.values():
        _fill(_peer_feed(session, most_threads), text, depth - _PROMPT)
    for threads in sorted({1, most_threads}):
        set_threads(threads)
        feeds = [_load(path), *(_peer_feed(session, threads) for session in sessions.values())]
        _fill(feeds[0], text, depth - _PROMPT)
        for task in _tasks(depth):
            turns = [functools.partial(task.run, feed, text) for feed in feeds]
            logits = torch.stack([turn().flatten() for turn in turns])
            if not (agreement := float(logits.corrcoef().min())) >= _LEAST_CORRELATION:
                raise RuntimeError(f"{task.name}: the logits correlate by only {agreement:.2f}.")
            ours, *others = times = time_interleaved(
                turns, seconds, least_rounds=_LEAST_ROUNDS, pause=_SPINNING_SECONDS * (threads > 1)
            )
            rates = [sum(count for _, count in task.calls) / statistics.median(x) for x in times]
            speed_ups = {
                name: median_ratio(x, ours) for name, x in zip(sessions, others, strict=True)
            }
            yield _Race(scheme, task.name, threads, rates, speed_ups)


def _node_rows(
    scheme: str, path: Path, session: peer.Session, text: Sequence[int], depth: int
) -> Iterator[Row]:
    set_threads(1)
    for task in _tasks(depth):
        start, count = task.calls[0]
        call = text[start : start + count], start
        cells = nodes.compared(nodes.our_times(path, *call), nodes.peer_times(session, *call))
        yield {"Scheme": scheme, "Task": task.name, **cells}


def _cost_of_capacity(path: Path, text: Sequence[int], settings: Settings) -> dict[str, float]:
    """Return each task's time early in a large context, over its time in the usual one."""
    set_threads(1)
    large = _compile("dynamic-int8", _LARGE_CONTEXT, settings.folder)
    feeds, costs = [_load(large), _load(path)], {}
    for task in _tasks(_PROMPT):
        turns = [functools.partial(task.run, feed, text) for feed in feeds]
        costs[task.name] = median_ratio(*time_interleaved(turns, settings.seconds))
    return costs


def _results(
    builds: Sequence[peer.Build],
    races: Sequence[_Race],
    node_rows: Sequence[Row],
    capacity: Mapping[str, float],
) -> Results:
    conda, *native = names = [build.name for build in builds]
    larger = f"time with a context of {_LARGE_CONTEXT:,} over that with {_CONTEXT:,}"
    tables = [
        Table(f"{_MODEL} ({' / '.join(['Lowerdeck', *names])})", [race.row() for race in races]),
        Table(f"Milliseconds in a call on 1 thread (Lowerdeck / {names[-1]})", node_rows),
    ]
    targets = [
        at_least(f"{x.scheme}, threads: {x.threads}. {x.task}: over {name}", speed_up, 1)
        for x in races
        for name, speed_up in x.speed_ups.items()
    ]
    targets += [
        at_most(f"{task}: {larger}", x, _MOST_COST_OF_CAPACITY) for task, x in capacity.items()
    ]

    def beside(build: str) -> str:
        reads, writes = (
            span(x.speed_ups[build] for x in races if x.task.startswith(verb))
            for verb in ("Read", "Write")
        )
        return f"reads a prompt {reads} and writes {writes} times as fast"

    threads = " and ".join(map(str, sorted({race.threads for race in races})))
    clauses = [
        *(f"{beside(name)} as in llama.cpp built for this processor" for name in native),
        f"{beside(conda)} as in conda-forge's llama.cpp, which has no AVX kernels of its own",
    ]
    headline = (
        f"With 8-bit and 4-bit weights, on {threads} threads, SmolLM2-135M {'. It '.join(clauses)}."
    )
    return Results(tables, targets, headline)
