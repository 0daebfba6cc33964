"""Describes the operators that a target does not run: where they are, why, and what to do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lowerdeck.backend import Compilation, Floats
from lowerdeck.backend.rules import refuses_data_sizes
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import Node, Trait, ops
from lowerdeck.passes.checks import nodes_for_checks
from lowerdeck.passes.decompositions import DECOMPOSITIONS

# Users seldom write these operators. Mostly, import adds them around another operator.
_HELPERS = (ops.cast, ops.transpose, ops.broadcast, ops.iota, ops.size_value)
# Integer work is bookkeeping up to this many steps, or up to this share of the model's arithmetic.
_BOOKKEEPING_STEPS, _BOOKKEEPING_SHARE = 4096, 0.01
_BOOKKEEPING_NAMES = 6


@dataclass(frozen=True)
class Fallback:
    """One operator that the target does not run."""

    op: str
    source: str
    """The `file:line` of the user's code, or the module path if the user wrote no such line."""
    reasons: Sequence[str]
    module: str
    code: str
    part_of: str
    """The model's operator that was decomposed into this one, or empty if there is none."""
    kernels: Sequence[str]
    """The runtime's kernels that run the operator."""
    advice: str
    work: int = 0
    """The operator's arithmetic steps, or if it only moves data, the elements that it writes."""
    is_bookkeeping: bool = False
    """Whether the operator only prepares a few indices, positions or masks for a float model."""

    def to_dict(self) -> dict[str, Any]:
        """Return the entry as the report's JSON has it."""
        fields = asdict(self)
        del fields["work"], fields["is_bookkeeping"]
        return fields


def nodes_off_target(compilation: Compilation) -> list[Node]:
    """Return the nodes that the target refuses.

    Of those that the runtime's kernels can run, two kinds are omitted: nodes that cost nothing,
    such as reshapes and the jumps of branches and loops, and nodes that only feed checks, and so
    compute no part of the model's results.
    """
    fallback = compilation.target.fallback
    refused = []
    for graph in compilation.module.graphs:
        for_checks = nodes_for_checks(graph)
        for node in graph:
            if compilation.lowerings.find(node):
                continue
            has_kernel = fallback and fallback.kernels.find(node)
            is_exempt = node in for_checks or node.subgraphs
            if not (fallback and has_kernel and (is_exempt or fallback.cost(node) == 0)):
                refused.append(node)
    return refused


def _label(node: Node) -> str:
    """Return the name under which the report lists a node: the model's operator, or the IR's."""
    is_users_operator = node.origin.op and not node.origin.is_part and node.op not in _HELPERS
    return node.origin.op if is_users_operator else node.op.name


def describe_fallbacks(compilation: Compilation, nodes: Sequence[Node]) -> list[Fallback]:
    """Return one entry for each operator of the model, however many nodes it became."""
    groups: dict[object, list[Node]] = {}
    for node in nodes:
        groups.setdefault((node.origin.identity, _label(node)), []).append(node)
    arithmetic = sum(work for node, work in own_arithmetic(compilation).items() if _has_reals(node))
    # In a model that computes only with integers, they are the work itself.
    limit = max(_BOOKKEEPING_STEPS, _BOOKKEEPING_SHARE * arithmetic) if arithmetic else -1
    return [_describe(compilation, group, limit) for group in groups.values()]


def own_arithmetic(compilation: Compilation) -> dict[Node, int]:
    """Return the arithmetic of each node in one call, over all the steps of the loops around it."""
    methods = compilation.module.methods.values()
    runs = (each for method in methods for each in ops.nodes_with_runs(method.graph))
    return {node: 0 if node.subgraphs else count * node.arithmetic for node, count in runs}


def _has_reals(node: Node) -> bool:
    """Return whether a node reads or writes float or quantized tensors."""
    return any(x.type.real.dtype.is_floating_point for x in (*node.inputs, *node.outputs))


def _is_integer_step(node: Node) -> bool:
    """Return whether a node computes on integers and booleans, or only turns them into floats."""
    if node.op in (ops.cast, ops.where):
        data = (x for x in node.inputs if not x.is_constant)
        return not any(x.type.real.dtype.is_floating_point for x in data)
    return not _has_reals(node)


def _work(node: Node) -> int:
    written = node.inputs[2:] if node.op is ops.put else node.outputs
    return max(node.arithmetic, sum(value.type.max_elements for value in written))


def _describe(compilation: Compilation, nodes: Sequence[Node], most_bookkeeping: float) -> Fallback:
    origin, label, work = nodes[0].origin, _label(nodes[0]), sum(map(_work, nodes))
    reasons = (reason for node in nodes for reason in _reasons(compilation, node))
    kernels = (name for node in nodes for name in compilation.kernels_of.get(node, ()))
    advice = (_advice(compilation, node) for node in nodes)
    return Fallback(
        op=label,
        source=origin.source,
        reasons=list(dict.fromkeys(reasons)),
        module=origin.module,
        code=origin.frame.code if origin.frame else "",
        part_of="" if origin.op == label else origin.op,
        kernels=list(dict.fromkeys(kernels)),
        advice=next(filter(None, advice), ""),
        work=work,
        is_bookkeeping=work <= most_bookkeeping and all(map(_is_integer_step, nodes)),
    )


def _advice(compilation: Compilation, node: Node) -> str | None:
    """Return what the user can change so that the target takes a node."""
    if node.op in (ops.lstm, ops.gru, ops.rnn) and not isinstance(node.inputs[0].shape[0], int):
        return "Compile one step, or a fixed chunk, with the hidden state as inputs and outputs."
    return compilation.target.advice.get(node.op)


def _reasons(compilation: Compilation, node: Node) -> list[str]:
    """Return sentences that say why the target, and any fallback, refuses a node."""
    target, lowerings = compilation.target, compilation.lowerings
    if node.subgraphs and target.fallback and node.op in target.fallback.kernels.by_op:
        return [f"{target.name} requires that {x}" for x in target.fallback.kernels.refusals(node)]
    # Without a lowering, a general rule is the cause only if it stopped a decomposition's parts.
    rewrites = (*target.decompositions, *DECOMPOSITIONS)
    has_rewrite = any(node.op in each.roots and each.is_for(node) for each in rewrites)
    is_of_one_type = all(value.dtype == node.output.dtype for value in node.inputs)
    has_one_data_type = is_of_one_type or Trait.REDUCTION in node.op.traits
    is_selection = node.op in (ops.define_size, ops.nonzero) and refuses_data_sizes(target.rules)
    has_rules = is_selection or node.op in lowerings.by_op or (has_rewrite and has_one_data_type)
    broken = _why_not_quantized(compilation, node)
    broken = broken or (lowerings.refusals(node) if has_rules else [])
    name = node.attrs.overload if node.op is ops.aten else _label(node)
    reasons = [f"{target.name} requires that {text}" for text in broken] or [
        f"{target.name} has no `{name}`, and no rewrite applies."
    ]
    if target.fallback and not target.fallback.kernels.find(node):
        refusals = target.fallback.kernels.refusals(node)
        reasons += [f"The runtime's kernels require that {text}" for text in refusals] or [
            "The runtime has no kernel for it either."
        ]
    return reasons


def _why_not_quantized(compilation: Compilation, node: Node) -> list[str]:
    """Return why a float node was not quantized, if the target leaves floats to its fallback."""
    policy = compilation.scheme.policy if compilation.scheme else None
    has_floats = any(x.dtype.is_floating_point for x in (*node.inputs, *node.outputs))
    if not policy or policy.floats is not Floats.FALLBACK or not has_floats:
        return []
    if policy.route(node):
        return ["the data is quantized, but it was left in float."]
    return policy.refusals(node)


def summarize_bookkeeping(entries: Sequence[Fallback]) -> list[str]:
    """Return two lines that count the bookkeeping among `entries`, or none if there is none."""
    counts = Counter(entry.op for entry in entries if entry.is_bookkeeping)
    if not counts:
        return []
    listed = counts.most_common(_BOOKKEEPING_NAMES)
    names = ", ".join(f"{count} {name}" for name, count in listed)
    others = counts.total() - sum(count for _, count in listed)
    return [
        f"  Integer bookkeeping on the CPU: {names}{f', {others} more' if others else ''}",
        "    Indices, positions and masks cost little. `report.fallbacks` and the JSON list each.",
    ]


def format_fallbacks(entries: Sequence[Fallback]) -> list[str]:
    """Return the lines that describe `entries`, those with the most work first.

    Entries from the same line of code, as in repeated layers, are printed once, and add up.
    """
    alike: dict[object, list[Fallback]] = {}
    for entry in entries:
        alike.setdefault((entry.op, entry.source, tuple(entry.reasons)), []).append(entry)
    lines = []
    for first, *others in sorted(alike.values(), key=lambda same: -sum(x.work for x in same)):
        name = f"{first.op} (for {first.part_of})" if first.part_of else first.op
        module = first.module if first.source != f"module {first.module}" else ""
        place = [
            name,
            module,
            f"and {len(others)} more" if others else "",
            first.source.rpartition("-packages/")[2],
            first.code,
        ]
        lines.append("  " + "   ".join(filter(None, place)))
        lines += [f"    {reason}" for reason in first.reasons]
        outcome = f"Runs on the CPU as {', '.join(first.kernels)}." if first.kernels else ""
        if closing := f"{outcome} {first.advice}".strip():
            lines.append(f"    {closing}")
    return lines


def refuse_unsupported(compilation: Compilation) -> None:
    """Raise an `UnsupportedError` that lists every operator that cannot be compiled.

    Under `strict`, that includes the operators that only the runtime's own kernels can run.
    """
    target, nodes = compilation.target, nodes_off_target(compilation)
    uncompilable = [
        node for node in nodes if not (target.fallback and target.fallback.kernels.find(node))
    ]
    offenders = describe_fallbacks(compilation, nodes if compilation.strict else uncompilable)
    if not offenders:
        return
    count = f"{len(offenders)} operator{'s' if len(offenders) > 1 else ''}"
    if uncompilable:
        heading = f"{count} cannot be compiled for {target.name}:"
        advice = (
            f"Write them with operators that `lowerdeck ops --target {target.name}` lists, or "
            "move them out of the model."
        )
    else:
        heading = f"{count} would be left off {target.name}, and `strict` is set:"
        advice = (
            "Change them in the model, or turn `strict` off to run them on the runtime's own "
            "kernels."
        )
    raise UnsupportedError("\n".join([heading, *format_fallbacks(offenders), advice]))
