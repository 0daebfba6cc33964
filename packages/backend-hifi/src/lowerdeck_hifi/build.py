"""The pass that takes a legal module to a folder of C."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from lowerdeck import UnsupportedError
from lowerdeck.backend import Artifact, Compilation, Memory, Signature
from lowerdeck.ir import Graph, Method, Value
from lowerdeck.passes import Pass
from lowerdeck_hifi import manifest, rules
from lowerdeck_hifi.calls import ALIGNMENT, FIRST_CHECK_STATUS, all_calls
from lowerdeck_hifi.emitter import Emitter, Plan
from lowerdeck_hifi.estimate import estimate
from lowerdeck_hifi.writing.constants import ConstantTable
from lowerdeck_hifi.writing.ends import End, find_ends
from lowerdeck_hifi.writing.library import headers_for
from lowerdeck_hifi.writing.self_test import write_self_test
from lowerdeck_hifi.writing.source import SourceWriter
from lowerdeck_hifi.writing.text import fill, label


def passes() -> Sequence[Pass[Compilation]]:
    return [Pass("serialize", _serialize, _source_text)]


def _source_text(done: Compilation) -> str:
    assert done.artifact
    return done.artifact.files[f"{done.options['name']}.c"].decode()


def _serialize(compilation: Compilation) -> None:
    method, name = compilation.module.methods["forward"], compilation.options["name"]
    _refuse_misfit_ends(compilation.target.name, method)
    plan = Emitter(compilation.lowerings).plan(method.graph)
    if plan.activation_bytes + plan.scratch_bytes > rules.LARGEST_BYTES:
        raise UnsupportedError(
            f"The activations take {plan.activation_bytes} bytes, and an arena holds 2 GB at most. "
            "Compile for smaller inputs."
        )
    ends, constants = find_ends(name, method, plan), ConstantTable()
    files = _sources(compilation, plan, ends, constants)
    files[f"{name}_self_test.c"] = write_self_test(name, method, ends, compilation.examples)

    memory = Memory(plan.activation_bytes, plan.scratch_bytes, constants.total_bytes)
    kernel_calls: Counter[str] = Counter()
    for call, steps in all_calls(plan.statements):
        kernel_calls[call.function] += steps * call.repeats
    details = {
        "target": compilation.target.name,
        "rounding": compilation.options["rounding"],
        **asdict(memory),
        "kernel_calls": dict(sorted(kernel_calls.items())),
    }
    written = [index for index, end in enumerate(ends) if end.is_written]
    files[manifest.FILE_NAME] = manifest.Manifest(
        name,
        Signature(method.inputs, method.outputs, updates=written),
        [end.offset for end in ends],
        plan.activation_bytes + plan.scratch_bytes,
        [f"{call.function} for {label(call.origin)}" for call in plan.calls],
        details,
        plan.check_messages,
    ).to_text()
    compilation.artifact = Artifact(
        [],
        memory,
        kernel_calls=kernel_calls,
        file_ends=[end.to_file_end() for end in ends],
        estimate=estimate(plan, compilation.target.name),
        settings=compilation.options,
        files={path: text.encode("ascii") for path, text in files.items()},
    )


def _sources(
    compilation: Compilation, plan: Plan, ends: Sequence[End], constants: ConstantTable
) -> dict[str, str]:
    name, writer = compilation.options["name"], SourceWriter(plan, constants)
    getsizes = [call.scratch.getsize for call in plan.calls if call.scratch]
    headers = headers_for([*(call.function for call in plan.calls), *getsizes])
    names = {"name": name, "NAME": name.upper()}
    source = fill(
        "model.c",
        **names,
        rounds_once=int(compilation.options["rounding"] == "single"),
        standins=_includes(headers, "standins/"),
        kernels=_includes(headers, "kernels/"),
        nnlib_functions=writer.nnlib_functions(),
        scratch_checks=writer.scratch_checks(),
        resets=writer.resets(),
        calls=writer.calls(),
        check_messages=writer.check_messages(),
    )
    header = fill(
        "model.h",
        **names,
        target=compilation.target.name,
        scheme=compilation.scheme.name if compilation.scheme else "float32",
        alignment=ALIGNMENT,
        first_check_status=FIRST_CHECK_STATUS,
        activation_bytes=plan.activation_bytes,
        scratch_bytes=plan.scratch_bytes,
        ends="".join(end.declaration() for end in ends),
    )
    return headers | {
        f"{name}.h": header,
        f"{name}.c": source,
        f"{name}_constants.h": constants.to_text(),
        "CMakeLists.txt": fill("CMakeLists.txt", **names),
    }


def _includes(headers: Mapping[str, str], folder: str) -> str:
    return "".join(f'#include "{path}"\n' for path in headers if path.startswith(folder))


def _refuse_misfit_ends(target: str, method: Method) -> None:
    """Support rules see only what an operator reads or gives."""
    graph = method.graph
    names = [port.name for port in (*method.inputs, *method.outputs) if port.type]
    names += [state.name for state in graph.states.values()]
    for name, value in zip(names, (*graph.inputs, *graph.outputs, *graph.states), strict=True):
        holder = Graph()
        holder.set_results([Value(value.type)])
        for rule in (rules.types_exist, rules.shapes_are_static):
            if reason := rule.refusal(holder.end):
                raise UnsupportedError(
                    f"`{name}` cannot be an input, output or state on {target}, which requires "
                    f"that {reason}"
                )
