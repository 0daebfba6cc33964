"""The part of the report that says what was quantized."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from lowerdeck.ir import Graph, Node, dtype_name, ops
from lowerdeck.quantize.layer_schemes import all_nodes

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
        origins = (node.origin for node in nodes)
        layers = ((each.op, each.module, str(each) if each.frame else "") for each in origins)
        return Mend(change, reason, list(dict.fromkeys("  ".join(filter(None, x)) for x in layers)))

    def __str__(self) -> str:
        lines = [f"Mended: {self.change}, since {self.reason}.", *self.layers[:_LISTED_LAYERS]]
        if (more := len(self.layers) - _LISTED_LAYERS) > 0:
            lines.append(f"and {more} more")
        return "\n  ".join(lines)


@dataclass(frozen=True)
class SelfCheck:
    """What the compile found when it ran the quantized graph beside the float one."""

    calls: int
    error: float
    """The error of the worst output, relative to that output's variation."""
    warning: str = ""
    """What failed on the batches that were held out of calibration, if anything did."""

    def __str__(self) -> str:
        calls = f"{self.calls} calls" if self.calls > 1 else "1 call"
        found = f"Checked on {calls}: the worst output is off by {self.error:.1%} of its variation."
        return f"{found} {self.warning}".rstrip()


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
        rows = (f"  {precision}: {listed(counts)}" for precision, counts in self.operators.items())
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


def summarize(scheme: str, graphs: Sequence[Graph]) -> Summary:
    """Count the operators of quantized graphs by their precision."""
    nodes = [node for graph in graphs for node in all_nodes(graph) if not node.body]
    operators: dict[str, Counter[str]] = {}
    arithmetic: Counter[bool] = Counter()
    for node in nodes:
        if node.op not in _CONVERSIONS and (precision := _precision(node)):
            operators.setdefault(precision, Counter())[node.op.name] += 1
            arithmetic[precision != "float"] += node.arithmetic
    return Summary(
        scheme,
        {precision: dict(counts.most_common()) for precision, counts in sorted(operators.items())},
        arithmetic[True] / max(arithmetic.total(), 1),
        sum(node.op in _CONVERSIONS for node in nodes),
    )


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
