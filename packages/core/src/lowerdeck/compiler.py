"""`compile`: the flow from a model to a program."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lowerdeck import plugins
from lowerdeck.backend import Compilation, Target
from lowerdeck.backend.constant_methods import ConstantMethods, resolve_constant_methods
from lowerdeck.backend.options import resolve_options
from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend import Converter
from lowerdeck.frontend.aten.fx_graphs import all_calls
from lowerdeck.frontend.capture.export import TORCH_LOCK, Model
from lowerdeck.frontend.methods import Methods, to_sources
from lowerdeck.frontend.pt2e import Prequantized, find_prequantized
from lowerdeck.frontend.sources import Sources
from lowerdeck.ir import Module
from lowerdeck.passes import Pipeline
from lowerdeck.passes.manager import without_collection
from lowerdeck.pipeline import FOLD_LIMIT_BYTES, prepare
from lowerdeck.program import Program
from lowerdeck.quantize import Quantize, Quantizer, reach_goal
from lowerdeck.quantize.calibration.batches import batches_by_method
from lowerdeck.quantize.prequantized.adoption import adopt_quantization, is_fake_quantize
from lowerdeck.quantize.self_check.checking import Trial
from lowerdeck.quantize.self_check.mending import Plan, check_and_mend
from lowerdeck.quantize.self_check.raising import Raised
from lowerdeck.report import build_report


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
    constant_methods: Mapping[str, Any] | None = None,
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
        constant_methods: Further methods that return fixed values, which a runner reads: a
            number, a bool, a string or a list of those, by name.
        optimize: "size" leaves out rewrites that grow the file.
        strict: Raise `UnsupportedError` if any operator would be left off the target.
        options: The target's own settings, which its operator page lists.
        dump_to: A folder that gets the result of each pass as text. The IR is then checked
            after each pass too, as it is when the environment sets `LOWERDECK_CHECK`.
    """
    chosen = plugins.find_target(target)
    if optimize not in FOLD_LIMIT_BYTES:
        raise LowerdeckError(f'`optimize` is "speed" or "size", not {optimize!r}.')
    settings = resolve_options(chosen.name, chosen.options, options or {})
    # A plugin's operators must be known to torch before a file that uses them is loaded.
    converters = plugins.converters()
    names = list(model) if isinstance(model, Mapping) else ["forward"]
    constants = resolve_constant_methods(constant_methods or {}, names)
    _refuse_other_methods(chosen, names, constants)
    with without_collection():
        sources = to_sources(model, inputs, kwargs, dynamic_shapes, converters)
    compiler = _Compiler(
        chosen,
        sources,
        converters,
        quantize,
        dump_to,
        optimize=optimize,
        strict=strict,
        options=settings,
        constant_methods=constants,
    )
    return compiler.compile()


@dataclass(frozen=True)
class _Run:
    """One run of the passes."""

    compilation: Compilation
    pipeline: Pipeline[Compilation]
    quantizer: Quantizer | None


class _Compiler:
    """Compiles traced sources. To tune or mend a quantization, it runs the early passes again."""

    def __init__(
        self,
        target: Target,
        sources: Sources,
        converters: Mapping[str, Converter],
        quantize: Quantize | None,
        dump_to: str | os.PathLike[str] | None,
        **settings: Any,
    ) -> None:
        self._target, self._sources, self._converters = target, sources, converters
        self._batches = {}
        if isinstance(quantize, Quantize) and quantize.calibration is not None:
            # Every run of the passes reads the same batches, which a generator would not allow.
            self._batches = batches_by_method(quantize.calibration, list(sources.methods))
            quantize = replace(quantize, calibration=self._batches)
        self._quantize, self._settings = quantize, settings
        self._dump_to = Path(dump_to) if dump_to else None
        self._examples: dict[str, list[Any]] = {}
        self._from_pt2e = self._prequantized = _from_pt2e(sources)
        self._needs_adoption = _has_other_quantization(sources)
        if self._needs_adoption:
            # The scales are known only after an import, and they decide the passes' quantizer.
            adopted = self._adopt(sources.import_(converters)[0])
            self._prequantized = self._from_pt2e or adopted

    def compile(self) -> Program:
        options, snr_db = self._with_goal_reached()
        # A model from PT2E has all its scales. Others may leave most of them to the quantizer.
        is_checked = isinstance(options, Quantize) and options.check and not self._from_pt2e
        run = self._start(options)
        if run.quantizer is None:
            seconds = self._run(run, run.pipeline)
            return Program(
                run.compilation, build_report(run.compilation, seconds), self._sources, {}, {}
            )
        seconds = self._run(run, run.pipeline.up_to("quantize"))
        if options and is_checked:
            began = time.perf_counter()
            run = self._checked_and_mended(run, options)
            seconds["quantize"] += time.perf_counter() - began
        seconds |= self._run(run, run.pipeline.after("quantize"))
        assert run.quantizer
        assert run.quantizer.summary
        summary = replace(run.quantizer.summary, snr_db=snr_db)
        report = build_report(run.compilation, seconds, summary)
        return Program(
            run.compilation, report, self._sources, run.quantizer.simulations, self._batches
        )

    def _with_goal_reached(self) -> tuple[Quantize | None, float | None]:
        """Return the options with any `snr_goal` replaced by exceptions, and the ratio reached."""
        options, methods = self._quantize, self._sources.methods
        if not isinstance(options, Quantize) or options.snr_goal is None:
            return options, None
        if set(methods) != {"forward"}:
            raise LowerdeckError(
                "`snr_goal` tunes one method. Compile each alone with it, and then all together "
                "with the `precision` that they print."
            )
        examples = methods["forward"].examples
        return reach_goal(options, self._target, examples, lambda each: self._attempt(Plan(each)))

    def _checked_and_mended(self, run: _Run, options: Quantize) -> _Run:
        """Check a run that has come as far as `quantize`, and return it or a mended one."""
        with without_collection():
            plan, checked = check_and_mend(
                options, self._target, self._trial(run), self._attempt, run.compilation.strict
            )
        if plan.mends:
            run = self._start(plan.options, plan.raised)
            self._run(run, run.pipeline.up_to("quantize"))
        assert run.quantizer
        summary = run.quantizer.summary
        assert summary
        run.quantizer.summary = replace(summary, mends=[*summary.mends, *plan.mends], check=checked)
        return run

    def _attempt(self, plan: Plan) -> Trial:
        """Compile as far as the quantized graphs, with no dumps."""
        run = self._start(plan.options, plan.raised)
        run.pipeline.up_to("quantize").run(run.compilation)
        return self._trial(run)

    def _trial(self, run: _Run) -> Trial:
        assert run.quantizer
        methods, quantizer = run.compilation.module.methods, run.quantizer
        return Trial(methods, quantizer.simulations, self._examples, quantizer.late_growth)

    def _start(self, options: Quantize | None, raised: Raised | None = None) -> _Run:
        quantizer = None
        if options is not None or self._prequantized is not None:
            quantizer = Quantizer(self._target, options, self._prequantized, raised)
        return _Run(*prepare(self._target, self._import, quantizer, **self._settings), quantizer)

    def _run(self, run: _Run, passes: Pipeline[Compilation]) -> dict[str, float]:
        """Run some passes with the user's checks and dumps, and return the seconds of each."""
        check = bool(self._dump_to or os.environ.get("LOWERDECK_CHECK"))
        return passes.run(run.compilation, check=check, dump_to=self._dump_to)

    def _import(self, compilation: Compilation) -> None:
        compilation.module, examples = self._sources.import_(self._converters)
        self._examples.update(examples)
        if self._needs_adoption:
            self._adopt(compilation.module)
        compilation.examples = examples.get(compilation.module.main_name)

    def _adopt(self, module: Module) -> Prequantized | None:
        scheme = self._quantize.scheme if isinstance(self._quantize, Quantize) else None
        return adopt_quantization(module, self._sources.integer_weights, self._target, scheme)


def _refuse_other_methods(target: Target, names: list[str], constants: ConstantMethods) -> None:
    """Raise if the target's format cannot hold these methods or constant methods."""
    serializer = plugins.find_serializer(target)
    if set(names) - {"forward"} and not serializer.takes_methods:
        raise UnsupportedError(
            f"A file for {target.name} holds only one method, `forward`. Compile each by itself."
        )
    if constants and not serializer.takes_constant_methods:
        raise UnsupportedError(
            f"A file for {target.name} holds no constant methods. Keep those values in the "
            "application."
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
