"""The part of the report that says what was quantized."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from lowerdeck.ir import Graph, Node, Trait, Value, dtype_name, ops

_CONVERSIONS = (ops.quantize, ops.dequantize)
_LAYERS_TO_NAME = 3
_LISTED_LAYERS = 6


@dataclass(frozen=True)
class Mend:
    """A change that the compile made of its own accord, to keep the quantized model working."""

    change: str
    reason: str
    layers: Sequence[str] = ()
    """Each layer that was changed, as its operator, its module path and its source line."""

    @staticmethod
    def of(change: str, reason: str, nodes: Iterable[Node]) -> "Mend":
        """Return a mend of the layers that these nodes belong to."""
        return Mend(change, reason, _layers_of(nodes))

    def __str__(self) -> str:
        return _with_layers(f"Mended: {self.change}, since {self.reason}.", self.layers)


@dataclass(frozen=True)
class SelfCheck:
    """What the compile found when it ran the quantized graph beside the float one."""

    calls: int
    error: float
    """The error of the worst output, relative to that output's variation."""
    held_out: int = 0
    """How many of the last calibration batches were judged under the ranges of the others."""

    def __str__(self) -> str:
        calls = f"{self.calls} calls" if self.calls > 1 else "1 call"
        calls += f", {self.held_out} of them held out of the ranges" if self.held_out else ""
        return f"Checked on {calls}: the worst output is off by {self.error:.1%} of its variation."


@dataclass(frozen=True)
class Summary:
    """How a compiled model is quantized."""

    scheme: str
    operators: Mapping[str, Mapping[str, int]]
    """For each precision, such as `int8` or `float`, how many of each IR operator have it."""
    arithmetic_share: float
    """The part of the floating-point arithmetic that is now quantized."""
    conversions: int
    """The number of `quantize` and `dequantize` nodes."""
    precision: Mapping[str, str] = field(default_factory=dict)
    """The exceptions that were in force: the user's, and those that `snr_goal` found."""
    snr_db: float | None = None
    """With `snr_goal`, the signal-to-noise ratio of the worst output, in a simulation."""
    outliers: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The layers that outliers would spoil, by remedy: `rescaled`, or a finer scheme."""
    needs_floats: Sequence[str] = ()
    """In a file that is meant to be all-integer, the layers that still compute in float."""
    mends: Sequence[Mend] = ()
    """What the compile changed of its own accord, to keep the model working."""
    check: SelfCheck | None = None
    """The result of the compile's own check, unless that was off or had no inputs to run on."""

    def __str__(self) -> str:
        def listed(counts: Mapping[str, int]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.items())

        heading = (
            f"Quantized as {self.scheme}: {self.arithmetic_share:.0%} of the arithmetic; "
            f"conversions: {self.conversions}"
        )
        rows = [f"  {precision}: {listed(counts)}" for precision, counts in self.operators.items()]
        if self.needs_floats:
            warning = "These layers need floating point, although the rest of the file is integer:"
            rows.append(_with_layers(warning, self.needs_floats))
        checked = map(str, filter(None, (*self.mends, self.check)))
        return "\n".join(
            [heading, *rows, *self._outlier_remedies(), *checked, *self._tuning_result()]
        )

    def _outlier_remedies(self) -> Iterator[str]:
        for remedy, layers in self.outliers.items():
            done = (
                "their scale was moved into the weights of"
                if remedy == "rescaled"
                else f"{remedy} was chosen for"
            )
            more = len(layers) - _LAYERS_TO_NAME
            names = ", ".join(layers[:_LAYERS_TO_NAME]) + (f" and {more} more" if more > 0 else "")
            yield f"  Because of outliers, {done} {names}."

    def _tuning_result(self) -> list[str]:
        if self.snr_db is None:
            return []
        reached = f"Signal to noise is {self.snr_db:.1f} dB"
        if not self.precision:
            return [f"{reached}, with no layer raised."]
        flags = (
            f"--precision {shlex.quote(f'{key}={name}')}" for key, name in self.precision.items()
        )
        return [
            f"{reached}. For the same file with no search, replace the goal by:",
            f"  precision={dict(self.precision)!r}",
            f"  {' '.join(flags)}",
        ]


def _layers_of(nodes: Iterable[Node]) -> list[str]:
    """Describe the layers of these nodes, each by its operator, module path and source line."""
    origins = (node.origin for node in nodes)
    layers = ((each.op, each.module, str(each) if each.frame else "") for each in origins)
    return list(dict.fromkeys("  ".join(filter(None, x)) for x in layers))


def _with_layers(heading: str, layers: Sequence[str]) -> str:
    lines = [heading, *layers[:_LISTED_LAYERS]]
    if (more := len(layers) - _LISTED_LAYERS) > 0:
        lines.append(f"and {more} more")
    return "\n  ".join(lines)


def summarize(scheme: str, graphs: Sequence[Graph], expects_integers: bool) -> Summary:
    """Count the operators of the quantized graphs of methods by their precision.

    `expects_integers` says that the file is for hardware that may have no floats.
    """
    runs = dict(each for graph in graphs for each in ops.nodes_with_runs(graph))
    nodes = [node for node in runs if not node.subgraphs]
    operators: dict[str, Counter[str]] = {}
    arithmetic: Counter[bool] = Counter()
    precisions = _precisions(nodes)
    for node, precision in precisions.items():
        operators.setdefault(precision, Counter())[node.op.name] += 1
        arithmetic[precision != "float"] += runs[node] * node.arithmetic
    in_float = (node for node, precision in precisions.items() if precision == "float")
    return Summary(
        scheme,
        {precision: dict(counts.most_common()) for precision, counts in sorted(operators.items())},
        arithmetic[True] / max(arithmetic.total(), 1),
        sum(node.op in _CONVERSIONS for node in nodes),
        needs_floats=_layers_of(in_float) if expects_integers else [],
    )


def _precisions(nodes: Iterable[Node]) -> dict[Node, str]:
    """Return each node's precision. Within a chain, it is that of the table that replaces it."""
    precisions: dict[Node, str] = {}
    within_chains: dict[Value, str] = {}
    for node in nodes:
        inherited = next((within_chains[x] for x in node.inputs if x in within_chains), None)
        if node.op in _CONVERSIONS or not (precision := inherited or _precision(node)):
            continue
        precisions[node] = precision
        # Only a chain goes from integers to floats without a conversion.
        is_link = Trait.ELEMENTWISE in node.op.traits and node.output.dtype == torch.float32
        if is_link and precision != "float":
            within_chains[node.output] = precision
    return precisions


def _precision(node: Node) -> str | None:
    """Return the name of a node's precision, or None if it has only integers and booleans."""
    values = (*node.inputs, *node.outputs)
    quants = [value.quant for value in values if value.quant]
    if not quants:
        return "float" if any(value.dtype.is_floating_point for value in values) else None
    if quants[0].is_dynamic:
        return f"dynamic-int{quants[1].width}"
    if node.op is ops.linear and not node.inputs[0].quant and not quants[0].dtype.is_floating_point:
        return f"int{quants[0].width}-weights"
    return "fp16" if quants[0].dtype.is_floating_point else dtype_name(quants[0].dtype)
