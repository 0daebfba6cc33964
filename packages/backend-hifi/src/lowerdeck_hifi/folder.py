"""Writes a legalized model as a C folder whose calls go to nnlib and to our own kernels."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from lowerdeck.backend import Compilation
from lowerdeck.c_folder import Emitter, FolderFormat, Library, Plan, Tolerance, tolerance_for
from lowerdeck.ir import Graph
from lowerdeck.passes import Pass
from lowerdeck_hifi import operators
from lowerdeck_hifi.c_sources import C_FOLDER, SOURCES
from lowerdeck_hifi.estimate import estimate
from lowerdeck_hifi.kernels import ALIGNMENT, is_in_nnlib

FORMAT = FolderFormat("hifi")

_RELEASES = "Needs nnlib 5.1.0 (HiFi 4) or 4.1.0 (HiFi 5)."
_RELEASE_CHECK = "requires_nnlib_5_1_0_on_hifi4_or_4_1_0_on_hifi5"

_ON_ANY_CORE = Tolerance(
    0.1, "A core with activation instructions computes a 16-bit sigmoid or tanh in its own way."
)

_PREAMBLE = """\
#ifdef LOWERDECK_USE_NNLIB
#include "xa_nnlib_api.h"
#else
#ifndef SINGLE_ROUNDING
#define SINGLE_ROUNDING {rounds_once:d}
#endif
{standins}#endif

/* An older nnlib lacks some of these functions. Naming each gives a build error that says so. */
static void {release_check}(void)
{{
{nnlib_functions}}}

{kernels}"""


def passes() -> Sequence[Pass[Compilation]]:
    return [Pass("serialize", _serialize, _source_text)]


def _source_text(compilation: Compilation) -> str:
    assert compilation.artifact
    return compilation.artifact.files[f"{compilation.options['name']}.c"].decode()


def _serialize(compilation: Compilation) -> None:
    method, rounding = compilation.module.methods["forward"], compilation.options["rounding"]
    plan = Emitter(compilation.lowerings, ALIGNMENT, "xa_nn_memmove_8_8").plan(method)
    library = _library(plan, rounding == "single")
    tolerance = _tolerance(method.graph)
    artifact = FORMAT.write(compilation, plan, library, tolerance, {"rounding": rounding})
    compilation.artifact = replace(artifact, estimate=estimate(plan, compilation.target.name))


def _tolerance(graph: Graph) -> Tolerance:
    tolerance = tolerance_for(graph, operators.quantize_floats)
    curves = (operators.int16_sigmoid, operators.int16_tanh)
    if any(node.op in curves for node in graph.all_nodes()):
        return tolerance._replace(exception=("LOWERDECK_USE_NNLIB", _ON_ANY_CORE))
    return tolerance


def _library(plan: Plan, rounds_once: bool) -> Library:
    """Return the kernels and stand-ins that a plan calls, and the switch to the real nnlib."""
    functions = [call.function for call in plan.calls]
    size_functions = [
        f for call in plan.calls if (f := call.scratch and call.scratch.size_function)
    ]
    headers = SOURCES.headers_for([*functions, *size_functions])
    # A compiler prints the line of an undeclared function, and with it the comment.
    in_nnlib = sorted({*filter(is_in_nnlib, functions), *size_functions})
    preamble = _PREAMBLE.format(
        rounds_once=rounds_once,
        standins=_includes(headers, "standins/"),
        release_check=_RELEASE_CHECK,
        nnlib_functions="".join(f"    (void){name}; /* {_RELEASES} */\n" for name in in_nnlib),
        kernels=_includes(headers, "kernels/"),
    )
    cmake = (C_FOLDER / "nnlib.cmake").read_text(encoding="ascii")
    return Library(preamble, headers, setup=f"    {_RELEASE_CHECK}();\n", cmake=cmake)


def _includes(headers: Mapping[str, str], folder: str) -> str:
    return "".join(f'#include "{path}"\n' for path in headers if path.startswith(folder))
