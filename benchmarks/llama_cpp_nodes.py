"""The time that Lowerdeck's file and llama.cpp spend on each kind of a language model's nodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.llama_cpp_peer import NodeTime, Session
from benchmarks.suite import Row
from lowerdeck_xnnpack.profiler import typical_calls

_KINDS = _LAYERS, _OUTPUT, _ATTENTION, _REST = (
    "Linear layers",
    "Output layer",
    "Attention",
    "The rest",
)
_RUNS = 3

Times = Mapping[str, float]
"""The seconds of one call, by the kind of node."""


def our_times(path: Path, tokens: Sequence[int], position: int) -> Times:
    """Divide a call of a `.pte` by the runtime's own trace. Its overhead is part of the rest."""
    from executorch.extension.pybindings import portable_lib

    program = portable_lib._load_program(str(path), enable_etdump=True)
    method: Any = program.load_method("forward")
    for _ in range(_RUNS):
        method([torch.tensor([tokens]), torch.tensor([position])])
    dump = path.with_suffix(".etdump")
    program.write_etdump_result_to_file(str(dump))
    times, layers = dict.fromkeys(_KINDS, 0.0), []
    for _, events, seconds in typical_calls(dump.read_bytes()):
        # llama.cpp's layers include the quantization of their inputs too.
        own = [
            spent
            for name, spent in events
            if name.startswith(("Fully Connected (NC, Q", "Convert"))
        ]
        is_attention = any(name.startswith("Softmax") for name, _ in events)
        times[_ATTENTION if is_attention else _REST] += seconds - sum(own)
        layers += own
    return times | {_LAYERS: sum(layers[:-1]), _OUTPUT: layers[-1]}


def peer_times(session: Session, tokens: Sequence[int], position: int) -> Times:
    """Divide the fastest of a few calls of llama.cpp on one thread, which stop after each node."""
    runs = [session.feed(tokens, position, 1, times_nodes=True)[1] for _ in range(_RUNS)]
    times = dict.fromkeys(_KINDS, 0.0)
    for node in min(runs, key=lambda run: sum(node.seconds for node in run)):
        times[_kind(node)] += node.seconds
    return times


def _kind(node: NodeTime) -> str:
    if node.op == "MUL_MAT" and node.operand.endswith(".weight"):
        return _OUTPUT if node.name == "result_output" else _LAYERS
    return _ATTENTION if node.op in ("MUL_MAT", "SOFT_MAX", "FLASH_ATTN_EXT") else _REST


def compared(ours: Times, peer: Times) -> Row:
    """Return the cells of each kind, and what the peer's kernel would gain where we lose most."""
    worst, total = max(_KINDS, key=lambda kind: ours[kind] - peer[kind]), sum(ours.values())
    loss = ours[worst] - peer[worst]
    cells = {kind: f"{1e3 * ours[kind]:.1f} / {1e3 * peer[kind]:.1f}" for kind in _KINDS}
    gain = f"{worst}: {total / (total - loss):.2f}" if loss > 0 else ""
    return cells | {"Gain from the peer's kernel": gain}
