"""The time of each node of a tuned file, beside those of the faster of ONNX Runtime and OpenVINO.

Runtimes fuse and name their nodes in their own ways. So each node is traced back to an operator of
the model, and listed under the last layer with weights that runs before or at that operator.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from torch import nn

import lowerdeck as ld
from benchmarks import architectures, peer_nodes, peers, races, rivals
from benchmarks.builds import build
from benchmarks.flows import ONNX, choices_of
from benchmarks.latency import Comparison, time_files
from benchmarks.peer_nodes import PeerNode
from benchmarks.processes import in_fresh_process
from benchmarks.suite import Results, Row, Settings, Table
from benchmarks.workloads import Workload, saved_workload
from lowerdeck.backend import Remote
from lowerdeck_xnnpack import runtime

MODELS = (
    "wake_words",
    "resnet18",
    "mobilenet_v2",
    "mobilenet_v3_small",
    "convnext",
    "lstm",
    "minilm",
    "vit_tiny",
)

_PEERS = {
    races.ONNX_RUNTIME: (peers.load_onnx_runtime, peer_nodes.on_onnx_runtime),
    races.OPENVINO: (peers.load_openvino, peer_nodes.on_openvino),
}
_DENSE, _DEPTHWISE, _ATTENTION, _NORMS, _OTHER = "Dense", "Depthwise", "Attention", "Norms", "Other"
_BETWEEN = "Between nodes"
_KINDS = (_DENSE, _DEPTHWISE, _ATTENTION, _NORMS, _OTHER, _BETWEEN)
_LAYER_OPERATORS = ("conv", "linear", "lstm")
_LAYER_KERNELS = re.compile("Conv|Gemm|FullyConnected|LSTM")
_NORM_KERNELS = re.compile("MVN|RMS|Normalization")


@dataclass(frozen=True)
class _Work:
    """Some time that a runtime spends on an operator of the model."""

    layer: str
    kind: str
    kernels: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class _Side:
    """One runtime's work on a model."""

    name: str
    work: Sequence[_Work]
    seconds: float
    """The time of a whole call that is not traced."""

    def by_kind(self) -> dict[str, float]:
        """Divide a call's time by kind. What the traced nodes do not account for lies between."""
        traced = sum(each.seconds for each in self.work)
        # Tracing slows some runtimes down.
        scale = min(self.seconds / traced, 1)
        times = {k: scale * sum(x.seconds for x in self.work if x.kind == k) for k in _KINDS}
        return times | {_BETWEEN: max(self.seconds - traced, 0)}


class _Operators:
    """Finds the layer and kind of an operator, by its place in the model or by its ONNX name."""

    def __init__(self, model: nn.Module, path: Path) -> None:
        self.by_place: dict[tuple[str, str], _Work] = {}
        self.by_name: dict[str, _Work] = {}
        self.layers = {"": _Work("", _OTHER)}
        layer = ""
        for node in onnx.load(path).graph.node:
            facts = {each.key: each.value for each in node.metadata_props}
            if not (scopes := facts.get("pkg.torch.onnx.name_scopes")):
                continue
            *_, module, call = ast.literal_eval(scopes)
            operator = re.sub(r"_\d+$", "", call)
            if node.op_type == "Conv":
                # A convolution takes the place of a batch norm that was folded into it.
                module, operator = node.input[1].rpartition(".")[0], "conv2d"
            kind = _kind(operator, model.get_submodule(module))
            if kind in (_DENSE, _DEPTHWISE):
                layer = module
                self.layers[layer] = _Work(layer, kind)
            self.by_place.setdefault((module, operator), _Work(layer, kind))
            self.by_name |= dict.fromkeys((node.name, *node.output), _Work(layer, kind))


def _kind(operator: str, module: nn.Module) -> str:
    if operator.startswith(_LAYER_OPERATORS):
        is_depthwise = isinstance(module, nn.Conv2d) and module.groups == module.in_channels > 1
        return _DEPTHWISE if is_depthwise else _DENSE
    return {"scaled_dot_product_attention": _ATTENTION, "layer_norm": _NORMS}.get(operator, _OTHER)


def run(settings: Settings, lists_layers: bool = True) -> Results:
    names = [name for name in settings.models if name in rivals.TARGETS]
    sides = in_fresh_process(_profile_all, names, settings)
    summary = [_summary(name, *each) for name, each in sides.items()]
    tables = [Table("Microseconds by kind of operator (Lowerdeck, tuned / the peer)", summary)]
    if lists_layers:
        tables += [_layers(name, *each) for name, each in sides.items()]
    return Results(tables)


def _profile_all(names: Sequence[str], settings: Settings) -> dict[str, tuple[_Side, _Side]]:
    tuned = races.tune(names, settings.folder)
    onnx_files = {name: build(ONNX, name, settings.peer_folder).path for name in names}
    loaders = {position: load for position, (load, _) in enumerate(_PEERS.values(), start=1)}
    comparisons = {
        name: Comparison(
            [tuned[name], *[onnx_files[name]] * len(_PEERS)],
            saved_workload(name, settings.folder),
            loaders=loaders,
        )
        for name in names
    }
    # Profiles are taken in the runtime's shared worker, which would otherwise use every core.
    Remote(runtime.set_threads, 1)
    sides = {}
    for name, (ours, *theirs) in time_files(comparisons, 1, settings.seconds).items():
        speed_up, peer = min(zip(map(ours.speed_up_over, theirs), _PEERS, strict=True))
        model, _ = architectures.load(name)
        operators = _Operators(model, onnx_files[name])
        (inputs,), _ = Workload.load(comparisons[name].workload)
        options = {"load_choices": choices_of(tuned[name])}
        program = ld.compile(model, inputs, "xnnpack", options=options)
        nodes = _PEERS[peer][1](onnx_files[name], inputs, settings.seconds)
        sides[name] = (
            _Side("Lowerdeck", list(_our_work(program, operators)), ours.best_seconds),
            _Side(peer, list(_peer_work(nodes, operators)), ours.best_seconds * speed_up),
        )
    return sides


def _our_work(program: ld.Program, operators: _Operators) -> Iterator[_Work]:
    for each in program.profile().layers:
        # An entry without kernels is the runtime's own time, which is mostly that of tracing.
        if each.kernels:
            work = operators.by_place.get((each.module, each.op), operators.layers[""])
            yield replace(work, kernels=", ".join(each.kernels), seconds=each.cost)


def _peer_work(nodes: Sequence[PeerNode], operators: _Operators) -> Iterator[_Work]:
    layer = ""
    for node in nodes:
        unnamed = _Work(layer, _NORMS if _NORM_KERNELS.search(node.kernel) else _OTHER)
        work = operators.by_name.get(node.name, unnamed)
        layer = work.layer
        if _LAYER_KERNELS.search(node.kernel):
            # A layer may be named after an activation or a sum that was fused into it.
            work = (
                operators.layers[layer] if node.name in operators.by_name else _Work(layer, _DENSE)
            )
        yield replace(work, kernels=node.kernel, seconds=node.seconds)


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}"


def _summary(name: str, ours: _Side, peer: _Side) -> Row:
    a, b = ours.by_kind(), peer.by_kind()
    worst = max(_KINDS, key=lambda kind: a[kind] - b[kind])
    closed = ours.seconds - max(a[worst] - b[worst], 0)
    return {
        "Model": name,
        "Peer": peer.name,
        **{
            kind: f"{_microseconds(a[kind])} / {_microseconds(b[kind])}"
            if a[kind] + b[kind]
            else ""
            for kind in _KINDS
        },
        "Speed-up": f"{peer.seconds / ours.seconds:.2f}",
        "Without the largest gap": f"{peer.seconds / closed:.2f} ({worst.lower()})",
    }


def _layers(name: str, *sides: _Side) -> Table:
    # The peer's nodes are in running order, and Lowerdeck's profile is not.
    rows: dict[str, dict[str, str]] = {
        each.layer: {"Layer": each.layer or "(input)"} for side in sides[::-1] for each in side.work
    }
    for side in sides:
        kernels: dict[str, Counter[str]] = defaultdict(Counter)
        for each in side.work:
            kernels[each.layer][each.kernels] += round(each.seconds * 1e6)
        for layer, row in rows.items():
            row[side.name] = str(kernels[layer].total())
            row[f"{side.name}'s nodes"] = "; ".join(
                f"{k} {n}" for k, n in kernels[layer].items() if n
            )
    return Table(f"{name}: microseconds for each layer and what follows it", list(rows.values()))
