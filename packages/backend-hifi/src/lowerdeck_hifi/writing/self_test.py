"""The self-test: the example input, and what the interpreter makes of it."""

from collections.abc import Sequence
from typing import Any

import torch

from lowerdeck import LowerdeckError
from lowerdeck.ir import Graph, Method, Trait, Value, ops, run_graph
from lowerdeck_hifi import operators
from lowerdeck_hifi.calls import Constant
from lowerdeck_hifi.writing.constants import ConstantTable
from lowerdeck_hifi.writing.ends import End
from lowerdeck_hifi.writing.text import fill, number

_EXACT = 0.0, "Integer kernels give the same bits everywhere, if they round as was compiled for."
_FLOAT = 1e-4, "Sums of floats depend a little on their order."
_MIXED = 0.1, "A float that differs in its last bit may be quantized to the next step."


def write_self_test(
    name: str, method: Method, ends: Sequence[End], examples: Sequence[Any] | None
) -> str:
    inputs, outputs = _known_call(method, examples)
    constants, copies, comparisons = ConstantTable(), [], []
    for end, tensor in zip(ends, (*inputs, *outputs), strict=True):
        if not tensor.numel():
            continue
        array, macro = constants.array(Constant(end.port.name, tensor)), end.function.upper()
        if end.side == "input":
            copies.append(f"    memcpy({end.function}(arena), {array}, {macro}_BYTES);\n")
        else:
            comparisons.append(f"    COMPARE({end.function}(arena), {array}, {macro}_COUNT);\n")
    tolerance, reason = _tolerance(method.graph)
    return fill(
        "model_self_test.c",
        name=name,
        NAME=name.upper(),
        constants=constants.to_text(),
        tolerance=number(tolerance),
        tolerance_reason=reason,
        inputs="".join(copies),
        comparisons="".join(comparisons),
    )


def _known_call(
    method: Method, examples: Sequence[Any] | None
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Export never runs the examples, so they may hold an index out of range. Then it is ones or
    zeros.
    """
    graph = method.graph
    candidates = [
        [torch.full(x.type.max_shape, filler, dtype=x.dtype) for x in graph.inputs]
        for filler in (1, 0)
    ]
    if examples is not None:
        pairs = zip(method.inputs, examples, strict=True)
        given = [x.permute(0, 2, 3, 1) if p.channels_last else x for p, x in pairs if p.type]
        candidates.insert(0, list(map(_stored, graph.inputs, given)))
    problems = []
    for inputs in candidates:
        try:
            return inputs, run_graph(graph, [x.clone() for x in inputs])
        except (IndexError, RuntimeError) as error:
            problems.append(error)
    raise LowerdeckError(
        f"The self-test needs an input that the model takes, but it fails: {problems[0]}. "
        "Compile with example inputs that it runs on in PyTorch."
    )


def _stored(value: Value, example: torch.Tensor) -> torch.Tensor:
    return value.quant.quantize(example.detach()) if value.quant else example.detach()


def _tolerance(graph: Graph) -> tuple[float, str]:
    inexact: set[Value] = set()
    for node in graph:
        is_exact = Trait.MOVEMENT in node.op.traits or node.op in (ops.dequantize, ops.clamp)
        if not inexact.isdisjoint(node.inputs):
            if node.op is operators.to_steps:
                return _MIXED
            inexact.update(node.outputs)
        elif node.output.dtype.is_floating_point and not is_exact:
            inexact.update(node.outputs)
    return _FLOAT if inexact else _EXACT
