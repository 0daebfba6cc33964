"""`compile`: the flow from a model to a program."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from lowerdeck import plugins
from lowerdeck.backend import Compilation, Target
from lowerdeck.backend.legalize import decompose, legalize
from lowerdeck.backend.long_sums import split_sums
from lowerdeck.backend.options import resolve_options
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.aten.fx_graphs import all_calls
from lowerdeck.frontend.capture.export import TORCH_LOCK, Model
from lowerdeck.frontend.methods import Methods, to_sources
from lowerdeck.frontend.pt2e import Prequantized, find_prequantized
from lowerdeck.frontend.sources import Sources
from lowerdeck.passes import Pass, Pipeline, simplify
from lowerdeck.passes.constants import own_constants
from lowerdeck.passes.manager import without_collection
from lowerdeck.program import Program
from lowerdeck.quantize import Quantize, Quantizer, reach_goal
from lowerdeck.quantize.adoption import adopt_quantization, is_fake_quantize
from lowerdeck.quantize.checking import Trial
from lowerdeck.quantize.half_models import restore_half_types, widen_half_model
from lowerdeck.quantize.mending import Plan, check_and_mend
from lowerdeck.quantize.raising import Raised
from lowerdeck.quantize.recording import recorded
from lowerdeck.report import build_report, refuse_unsupported

# For each value of `optimize`, the largest constant that folding may create from smaller ones.
_FOLD_LIMIT_BYTES = {"speed": 4 << 20, "size": 0}

_Started = tuple[Compilation, Pipeline[Compilation], Any]


@contextlib.contextmanager
def _one_at_a_time() -> Iterator[None]:
    """Run one compile at a time, since export changes torch's global state."""
    with TORCH_LOCK:
        yield


@_one_at_a_time()
def compile(
    model: Model | Methods,
    inputs: tuple[Any, ...] | Mapping[str, tuple[Any, ...]] | None = None,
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
        model: A `torch.nn.Module`, an `ExportedProgram`, or the path of a `.pt2` file. For
            several methods, a dict of those or of a module's bound methods, by name; `inputs`,
            `kwargs` and `dynamic_shapes` are then dicts by the same names.
        inputs: Example arguments. Optional for a model that is already exported.
        target: The name of an installed target; `lowerdeck targets` lists them.
        kwargs: Example keyword arguments.
        quantize: A scheme and its calibration data. Without it, a model keeps its own types,
            or if it is quantized already, its scales. A result that quantization has broken is
            mended, as the report then says, or refused.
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
    _refuse_other_methods(chosen, model)
    with without_collection():
        sources = to_sources(model, inputs, kwargs, dynamic_shapes, converters)
    programs = {name: source.exported for name, source in sources.methods.items()}
    scheme = quantize.scheme if isinstance(quantize, Quantize) else None
    prequantized = from_pt2e = _from_pt2e(sources)
    if needs_adoption := _has_other_quantization(sources):
        # The scales are known only after an import, and they decide the passes' quantizer.
        module, _ = sources.import_(converters)
        adopted = adopt_quantization(module, sources.integer_weights, chosen, scheme)
        prequantized = prequantized or adopted
    examples: dict[str, list[Any]] = {}
    run_options: dict[str, Any] = {
        "check": bool(dump_to or os.environ.get("LOWERDECK_CHECK")),
        "dump_to": Path(dump_to) if dump_to else None,
    }

    def import_(compilation: Compilation) -> None:
        compilation.module, found = sources.import_(converters)
        examples.update(found)
        if needs_adoption:
            adopt_quantization(compilation.module, sources.integer_weights, chosen, scheme)
        compilation.examples = examples.get(compilation.module.main_name)

    def start(quantize: Quantize | None, raised: Raised | None = None) -> _Started:
        is_quantized = quantize is not None or prequantized is not None
        quantizer = Quantizer(chosen, quantize, prequantized, raised) if is_quantized else None
        compilation, pipeline = prepare(
            chosen, import_, quantizer, optimize=optimize, strict=strict, options=settings
        )
        return compilation, pipeline, quantizer

    def as_trial(compilation: Compilation, quantizer: Quantizer) -> Trial:
        methods = compilation.module.methods
        return Trial(methods, quantizer.simulations, examples, quantizer.late_growth)

    def attempt(plan: Plan) -> Trial:
        compilation, pipeline, quantizer = start(plan.options, plan.raised)
        pipeline.up_to("quantize").run(compilation)
        return as_trial(compilation, quantizer)

    snr_db = None
    if isinstance(quantize, Quantize) and quantize.snr_goal is not None:
        if set(programs) != {"forward"}:
            raise LowerdeckError(
                "`snr_goal` tunes one method. Compile each alone with it, and then all together "
                "with the `precision` that they print."
            )
        given = sources.methods["forward"].examples
        quantize, snr_db = reach_goal(quantize, chosen, given, lambda each: attempt(Plan(each)))

    # A model from PT2E has all its scales. Others may leave most of them to the quantizer.
    is_checked = isinstance(quantize, Quantize) and quantize.check and not from_pt2e
    if quantize and is_checked:
        quantize = replace(quantize, calibration=recorded(quantize.calibration))
    compilation, pipeline, quantizer = start(quantize)
    if quantizer is None:
        seconds = pipeline.run(compilation, **run_options)
        return Program(compilation, build_report(compilation, seconds), sources, {})

    seconds = pipeline.up_to("quantize").run(compilation, **run_options)
    summary = quantizer.summary
    if quantize and is_checked:
        began = time.perf_counter()
        with without_collection():
            first = as_trial(compilation, quantizer)
            plan, checked = check_and_mend(quantize, chosen, first, attempt, strict)
        if plan.mends:
            compilation, pipeline, quantizer = start(plan.options, plan.raised)
            pipeline.up_to("quantize").run(compilation, **run_options)
        mends = [*quantizer.summary.mends, *plan.mends]
        summary = replace(quantizer.summary, mends=mends, check=checked)
        seconds["quantize"] += time.perf_counter() - began
    seconds |= pipeline.after("quantize").run(compilation, **run_options)
    report = build_report(compilation, seconds, replace(summary, snr_db=snr_db))
    return Program(compilation, report, sources, quantizer.simulations)


def _refuse_other_methods(target: Target, model: Model | Methods) -> None:
    is_plain = not isinstance(model, Mapping) or set(model) <= {"forward"}
    if not is_plain and not plugins.find_serializer(target).takes_methods:
        raise UnsupportedError(
            f"A file for {target.name} holds only one method, `forward`. Compile each by itself."
        )


def _from_pt2e(sources: Sources) -> Prequantized | None:
    programs = [source.exported for source in sources.methods.values()]
    prequantized = next(filter(None, map(find_prequantized, programs)), None)
    if prequantized and len(programs) > 1:
        raise UnsupportedError(
            "A model from PT2E compiles as one method. For several, give the float model and "
            "`quantize=`."
        )
    return prequantized


def _has_other_quantization(sources: Sources) -> bool:
    """Return whether a model has quantized tensors for weights, or calls `fake_quantize`."""
    transitions = (each for source in sources.methods.values() for each in source.transitions)
    calls = (call for each in transitions for call in all_calls(each.program.graph_module))
    return bool(sources.integer_weights) or any(is_fake_quantize(call.target) for call in calls)


def prepare(
    target: Target,
    import_: Callable[[Compilation], None],
    quantizer: Quantizer | None,
    **settings: Any,
) -> tuple[Compilation, Pipeline[Compilation]]:
    """Return a new compilation, and its passes as the plugins have edited them."""
    serializer = plugins.find_serializer(target)
    compilation = Compilation(target, plugins.lowerings(target), **settings)
    pipeline = Pipeline([*_shared_passes(import_, quantizer), *serializer.passes()])
    pipeline = plugins.edit_pipeline(target, pipeline)
    # This raises if the target's own plugin failed in one of those hooks, and is now disabled.
    plugins.find_target(target.name)
    return compilation, pipeline


def _shared_passes(
    import_: Callable[[Compilation], None], quantizer: Quantizer | None
) -> list[Pass[Compilation]]:
    def import_in_float32(compilation: Compilation) -> None:
        import_(compilation)
        widen_half_model(compilation, is_quantized=quantizer is not None)

    def simplify_(compilation: Compilation) -> None:
        for graph in compilation.module.graphs:
            simplify(graph, _FOLD_LIMIT_BYTES[compilation.optimize])

    def check_support(compilation: Compilation) -> None:
        restore_half_types(compilation)
        refuse_unsupported(compilation)

    def own_constants_(compilation: Compilation) -> None:
        for graph in compilation.module.graphs:
            own_constants(graph)

    return [
        Pass("import", import_in_float32),
        Pass("simplify", simplify_),
        Pass("split", quantizer.split if quantizer else _skip),
        Pass("decompose", decompose),
        Pass("tidy", simplify_),
        Pass("quantize", quantizer.quantize if quantizer else _skip),
        Pass("legalize", legalize),
        Pass("split-sums", split_sums),
        Pass("check-support", check_support),
        Pass("own-constants", own_constants_),
    ]


def _skip(compilation: Compilation) -> None:
    """Do nothing. Every pipeline has the same passes, so that plugins can place theirs by name."""
