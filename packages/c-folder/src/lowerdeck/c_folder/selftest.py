"""Writes the self-test, which runs the example input and expects the IR interpreter's result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from lowerdeck import LowerdeckError
from lowerdeck.backend import Compilation, stored_inputs
from lowerdeck.c_folder.accessors import Accessor
from lowerdeck.c_folder.constants import ConstantTable, Text
from lowerdeck.c_folder.plan import Constant
from lowerdeck.c_folder.syntax import comment, fill, number
from lowerdeck.ir import Graph, Method, Op, Trait, Value, ops, run_graph


class Tolerance(NamedTuple):
    """How far the self-test lets an output differ from the IR interpreter's."""

    error: float
    """The bound on the L2 norm of the difference, relative to that of the expected output. At 0,
    every element must be equal.
    """
    reason: str
    """A sentence that explains the bound, which becomes a comment in the self-test."""
    exception: "tuple[str, Tolerance] | None" = None
    """A macro, and the tolerance that applies instead in a build that defines it."""


_PLACEHOLDER = "\0"
"""Marks the place of the constants in the filled template. No C text contains it."""

_EXACT = Tolerance(0.0, "Integer kernels give the same bits on every core that rounds as compiled.")
_FLOAT = Tolerance(1e-4, "A sum of floats depends a little on the order of its terms.")
_MIXED = Tolerance(0.1, "A float that differs in its last bit may be quantized to the next step.")


def tolerance_for(graph: Graph, quantize: Op) -> Tolerance:
    """Return the self-test's tolerance, by whether floats are computed and then quantized.

    `quantize` is the operator with which the graph quantizes floats.
    """
    inexact: set[Value] = set()
    for node in graph.all_nodes():
        if node.subgraphs:
            # Floats are not traced across the boundary of a branch or a loop, but assumed inexact.
            inner = (x for nested in node.subgraphs for x in nested.inputs)
            inexact.update(x for x in (*inner, *node.outputs) if x.dtype.is_floating_point)
            continue
        is_exact = Trait.MOVEMENT in node.op.traits or node.op in (ops.dequantize, ops.clamp)
        if not inexact.isdisjoint(node.inputs):
            if node.op is quantize:
                return _MIXED
            inexact.update(node.outputs)
        elif node.output.dtype.is_floating_point and not is_exact:
            inexact.update(node.outputs)
    return _FLOAT if inexact else _EXACT


def write_self_test(
    compilation: Compilation, accessors: Sequence[Accessor], alignment: int, tolerance: Tolerance
) -> Text:
    """Return the text of `NAME_self_test.c`."""
    method, name = compilation.module.methods["forward"], compilation.options["name"]
    inputs, outputs = _reference_run(method, compilation.examples)
    constants, copies, comparisons = ConstantTable(alignment), [], []
    for each, tensor in zip(accessors, (*inputs, *outputs), strict=True):
        if not tensor.numel():
            continue
        array, macro = constants.array(Constant(each.port.name, tensor)), each.function.upper()
        if each.side == "input":
            copies.append(f"    memcpy({each.function}(arena), {array}, {macro}_BYTES);\n")
        else:
            comparisons.append(f"    COMPARE({each.function}(arena), {array}, {macro}_COUNT);\n")
    text = fill(
        "model_self_test.c",
        name=name,
        NAME=name.upper(),
        constants=_PLACEHOLDER,
        tolerance=_definition(tolerance),
        inputs="".join(copies),
        comparisons="".join(comparisons),
    )
    before, _, after = text.partition(_PLACEHOLDER)
    return [before, *constants.to_text(), after]


def _definition(tolerance: Tolerance) -> str:
    """Return the C that defines the macro `TOLERANCE`."""
    usual = f"{comment(tolerance.reason)}\n#define TOLERANCE {number(float(tolerance.error))}"
    if not tolerance.exception:
        return usual
    macro, other = tolerance.exception
    return f"#ifdef {macro}\n{_definition(other)}\n#else\n{usual}\n#endif"


def _reference_run(
    method: Method, examples: Sequence[Any] | None
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return inputs that the method runs on, as the arena stores them, and the outputs for them.

    Export never runs the examples, so they may hold an index out of range. If they fail, the inputs
    are all ones or all zeros.
    """
    graph = method.graph
    candidates = [
        [torch.full(x.type.max_shape, filler, dtype=x.dtype) for x in graph.inputs]
        for filler in (1, 0)
    ]
    if examples is not None:
        candidates.insert(0, stored_inputs(method, examples))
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
