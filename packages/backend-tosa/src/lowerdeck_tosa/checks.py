"""Run-time checks. TOSA cannot fail a call, so a file reports them in one extra output.

That output is the last, and has one boolean for each check: true if it passed. The messages are
kept in the file's header, ahead of the signature.
"""

import json
import struct
from collections.abc import Sequence

import torch

from lowerdeck.backend import lowering
from lowerdeck.ir import Builder, Graph, Node, Value, ops
from lowerdeck_tosa import rules
from lowerdeck_tosa.emitter import GraphEmitter

OUTPUT_NAME = "checks"

_MAGIC = b"LWC1"
_PREFIX = struct.Struct("<4sI")


@lowering(
    ops.check,
    exempt_from=[rules.rank_fits],
    note="Its result is an element of the output `checks`.",
)
def check(out: GraphEmitter, node: Node) -> None:
    (condition,) = node.inputs
    passed = out.reshape(condition, [condition.type.max_elements])
    if passed.shape != (1,):
        passed = out.operator("REDUCE_ALL", [passed], [1], axis=0)
    out.bind(node.output, passed)


def gather_results(graph: Graph) -> tuple[Value | None, list[str]]:
    """Add a vector with the result of each check, and return it with the checks' messages."""
    nodes = [node for node in graph if node.op is ops.check]
    results = Builder(graph).stack(node.output for node in nodes) if nodes else None
    return results, [node.attrs.message for node in nodes]


def to_header(messages: Sequence[str]) -> bytes:
    """Encode the messages as a magic number, a length and a JSON list, or no bytes if none."""
    text = json.dumps(list(messages)).encode()
    return _PREFIX.pack(_MAGIC, len(text)) + text if messages else b""


def from_header(header: memoryview) -> tuple[list[str], memoryview]:
    """Return the messages that a header begins with, and the rest of the header."""
    if header[: len(_MAGIC)] != _MAGIC:
        return [], header
    end = _PREFIX.size + _PREFIX.unpack_from(header)[1]
    return list(map(str, json.loads(bytes(header[_PREFIX.size : end])))), header[end:]


def raise_if_failed(messages: Sequence[str], results: torch.Tensor) -> None:
    """Raise for the first check that failed, since it may have caused the others to."""
    for message, passed in zip(messages, results.tolist(), strict=True):
        if not passed:
            raise ops.CheckFailedError(message)
