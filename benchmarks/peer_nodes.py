"""The time of each node of an ONNX file, on ONNX Runtime and on OpenVINO."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from benchmarks import peers
from benchmarks.timing import time_interleaved


class PeerNode(NamedTuple):
    name: str
    """The name of an ONNX node or of its result, or else one that the runtime made up."""
    kernel: str
    seconds: float


def on_onnx_runtime(path: Path, inputs: Sequence[Tensor], seconds: float) -> list[PeerNode]:
    """Return the nodes in running order, each with its median time."""
    with tempfile.TemporaryDirectory() as folder:
        session = peers.onnx_session(path, 1, profile_to=Path(folder, "profile"))
        # Each event is written as JSON, so a long trace takes far longer to read than to record.
        time_interleaved([peers.bind_onnx(session, inputs)], seconds / 20)
        events = json.loads(Path(session.end_profiling()).read_text())
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    for event in events:
        if event["cat"] == "Node":
            name = event["name"].removesuffix("_kernel_time").removesuffix("_nchwc")
            times[name.partition("/")[0], event["args"]["op_name"]].append(event["dur"] / 1e6)
    return [PeerNode(*key, statistics.median(each)) for key, each in times.items()]


def on_openvino(path: Path, inputs: Sequence[Tensor], seconds: float) -> list[PeerNode]:
    """Return the nodes in running order, each with its mean time, which is all that is kept."""
    request = peers.openvino_request(path, 1, profiles=True)
    time_interleaved([peers.bind_openvino(request, inputs)], seconds)
    return [
        PeerNode(each.node_name.partition("/")[0], each.node_type, each.real_time.total_seconds())
        for each in request.profiling_info
        if each.real_time
    ]
