"""The errors for calibration data and quantized results that no mend can make up for."""

from collections.abc import Sequence

from lowerdeck.backend import Floats
from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import Node, ops
from lowerdeck.quantize.calibration.batches import without_glitches
from lowerdeck.quantize.search import Layer
from lowerdeck.quantize.self_check import examples
from lowerdeck.quantize.self_check.checking import Finding
from lowerdeck.quantize.self_check.judged_data import JudgedData

_ACCEPT = "To take the result as it is, pass `check=False` to `ld.Quantize`, or `--no-check`."


def refuse_zeros(data: JudgedData) -> None:
    """Raise if all of a method's calibration data is zeros."""
    for name, batches in data.batches.items():
        if examples.is_all_zeros(data.spread(name)) and examples.is_all_zeros(
            data.to_calls(name, batches)
        ):
            raise LowerdeckError(
                "The calibration data is all zeros, so it says nothing about the ranges of "
                f"real inputs.\n  Give batches of typical inputs. {_ACCEPT}"
            )


def refuse_other_units(data: JudgedData, finding: Finding) -> None:
    """Raise if the example fails because it is in other units than the calibration data."""
    name = finding.method
    names = [port.name for port in data.first.simulations[name].ports if port.type]
    if problem := examples.mismatch(names, data.examples[name], data.spread(name)):
        graph = data.graphs[name]
        reader = next((node for x in graph.inputs for node in x.users if node.outputs), None)
        place = f"\n  It is first read at {reader.origin}" if reader else ""
        raise LowerdeckError(
            f"The calibration data cannot stand for the example. {problem} Quantization "
            f"breaks {finding}.{place}\n  Prepare both as the application prepares its inputs, "
            f"or use a calibration batch as the example. {_ACCEPT}"
        )


def unmendable(data: JudgedData, finding: Finding, groups: Sequence[Layer]) -> LowerdeckError:
    """Return the error for a result that nothing mends. `groups` lists the worst layers first."""
    options, scheme = data.first.plan.options, data.first.quantizer.scheme
    lines, floats = [], scheme.policy.floats
    if groups:
        worst = _range_setter(groups[0][-1])
        layer = worst.origin.module or worst.origin.op
        lines.append(f"The most harm is done by `{layer}`, at {worst.origin}")
        if floats is not Floats.NATIVE and options.io in (None, "float"):
            io = ', io="float"' if floats is Floats.NONE else ""
            lines.append(f'Keep it in float with `precision={{"{layer}": "float"}}{io}`.')
    if options.io in ("int8", "uint8"):
        lines.append(
            f'With `io="{options.io}"`, each input and output has 256 steps. Leave `io` out, '
            "or return parts with unlike ranges separately, and without a large offset."
        )
    if finding.is_on_example and scheme.activations:
        lines.append("If the example only gives the shapes, use a calibration batch instead.")
    calls = data.to_calls(finding.method, data.batches.get(finding.method, ()))
    usual = set(map(id, without_glitches(calls)))
    if glitch := next((n for n, call in enumerate(calls, 1) if id(call) not in usual), None):
        lines.append(f"Calibration batch {glitch} is far larger than the others. Is it a glitch?")
    if options.precision:
        lines.append("The layers that `precision` names were left as it says.")
    heading = f"Quantization as {options.scheme} breaks {finding}, and no mend was found."
    return LowerdeckError("\n  ".join([heading, *lines, _ACCEPT]))


def _range_setter(node: Node) -> Node:
    """Return the concatenation whose range a node's result has to share, or else the node."""
    reader = node.output.only_user
    while reader and reader.op in (ops.reshape, ops.transpose):
        reader = reader.output.only_user
    return reader if reader and reader.op is ops.concat else node
