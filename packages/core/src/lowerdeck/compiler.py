"""`compile`: the flow from a model to a program."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from lowerdeck import plugins
from lowerdeck.backend import Compilation, Target
from lowerdeck.backend.legalize import decompose, legalize
from lowerdeck.backend.options import resolve_options
from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend import Model, find_prequantized, import_program, to_exported
from lowerdeck.inputs import flatten_inputs
from lowerdeck.passes import Pass, Pipeline, own_constants, simplify
from lowerdeck.program import Program
from lowerdeck.quantize import Quantize, Quantizer
from lowerdeck.report import build_report, refuse_unsupported

# Folding computes an operator ahead even if its result outgrows its operands, up to this size.
_FOLD_LIMIT_BYTES = {"speed": 4 << 20, "size": 0}


def compile(
    model: Model,
    inputs: tuple[Any, ...] | None = None,
    target: str = "",
    *,
    kwargs: Mapping[str, Any] | None = None,
    quantize: Quantize | None = None,
    dynamic_shapes: Any = None,
    optimize: Literal["speed", "size"] = "speed",
    strict: bool = False,
    options: Mapping[str, Any] | None = None,
    dump_to: str | os.PathLike[str] | None = None,
) -> Program:
    """Compile a model for a target.

    Args:
        model: A `torch.nn.Module`, an `ExportedProgram`, or the path of a `.pt2` file.
        inputs: Example arguments. Optional for a model that is already exported.
        target: The name of an installed target; `lowerdeck targets` lists them.
        kwargs: Example keyword arguments.
        quantize: A scheme and its calibration data. Without it, a model keeps its own types,
            or if PT2E has quantized it, its scales.
        dynamic_shapes: As `torch.export.export` takes it. Every `Dim` needs a `max`.
        optimize: "size" leaves out rewrites that grow the file.
        strict: Raise `UnsupportedError` if any operator would be left off the target.
        options: The target's own settings, which its operator page lists.
        dump_to: A folder that gets the result of each pass as text. The IR is then checked
            after each pass too, as it is when the environment sets `LOWERDECK_CHECK`.
    """
    chosen = plugins.find_target(target)
    if optimize not in _FOLD_LIMIT_BYTES:
        raise LowerdeckError(f'`optimize` is "speed" or "size", not {optimize!r}.')
    settings = resolve_options(chosen.name, chosen.options, options or {})
    # A plugin's operators must be known to torch before a file that uses them is loaded.
    converters = plugins.converters()
    exported, examples = to_exported(model, inputs, kwargs, dynamic_shapes)
    prequantized = find_prequantized(exported)
    is_float = quantize is None and prequantized is None
    quantizer = None if is_float else Quantizer(chosen, quantize, prequantized)

    def import_(compilation: Compilation) -> None:
        compilation.module = import_program(exported, converters)
        if examples:
            ports = compilation.module.methods["forward"].inputs
            compilation.examples = flatten_inputs(exported, ports, *examples)

    compilation, pipeline = prepare(
        chosen, import_, quantizer, optimize=optimize, strict=strict, options=settings
    )
    check = bool(dump_to or os.environ.get("LOWERDECK_CHECK"))
    seconds = pipeline.run(compilation, check=check, dump_to=Path(dump_to) if dump_to else None)
    summary, simulation = (quantizer.summary, quantizer.simulation) if quantizer else (None, None)
    report = build_report(compilation, seconds, summary)
    return Program(compilation, report, exported, examples, simulation)


def prepare(
    target: Target,
    import_: Callable[[Compilation], None],
    quantizer: Quantizer | None,
    **settings: Any,
) -> tuple[Compilation, Pipeline[Compilation]]:
    """A compilation that has not begun, and its passes as the plugins have edited them."""
    serializer = plugins.find_serializer(target)
    compilation = Compilation(target, plugins.lowerings(target), **settings)
    pipeline = Pipeline([*_shared_passes(import_, quantizer), *serializer.passes()])
    plugins.edit_pipeline(target, pipeline)
    # This raises if one of those hooks cost the target its own plugin.
    plugins.find_target(target.name)
    return compilation, pipeline


def _shared_passes(
    import_: Callable[[Compilation], None], quantizer: Quantizer | None
) -> list[Pass[Compilation]]:
    def simplify_(compilation: Compilation) -> None:
        for graph in compilation.module.graphs:
            simplify(graph, _FOLD_LIMIT_BYTES[compilation.optimize])

    def own_constants_(compilation: Compilation) -> None:
        for graph in compilation.module.graphs:
            own_constants(graph)

    return [
        Pass("import", import_),
        Pass("simplify", simplify_),
        Pass("split", quantizer.split if quantizer else _skip),
        Pass("decompose", decompose),
        Pass("tidy", simplify_),
        Pass("quantize", quantizer.quantize if quantizer else _skip),
        Pass("legalize", legalize),
        Pass("check-support", refuse_unsupported),
        Pass("own-constants", own_constants_),
    ]


def _skip(compilation: Compilation) -> None:
    """Every pipeline has the same passes, so that a plugin can place its own by name."""
