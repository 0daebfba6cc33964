"""`compile`: the flow from a model to a program."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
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
from lowerdeck.quantize import Quantize, Quantizer, Summary, reach_goal
from lowerdeck.quantize.calibration.batches import Batches, batches_by_method
from lowerdeck.quantize.prequantized.adoption import adopt_quantization, is_fake_quantize
from lowerdeck.quantize.self_check.mending import check_and_mend
from lowerdeck.quantize.trials import Plan, Trial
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
        self._batches: Mapping[str, Batches] = {}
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
        if self._quantize is None and self._prequantized is None:
            compilation, passes = prepare(self._target, self._import, None, **self._settings)
            report = build_report(compilation, self._run(compilation, passes, self._dump_to))
            return Program(compilation, report, self._sources, {}, {})
        quantizer = Quantizer(self._target, self._quantize, self._prequantized)
        first, seconds = self._up_to_quantize(Plan(quantizer.options), quantizer, self._dump_to)
        began = time.perf_counter()
        with without_collection():
            trial, summary = self._tuned_and_checked(first)
        seconds["quantize"] += time.perf_counter() - began
        if self._dump_to and trial is not first:
            # The dumps must show the passes that made the file.
            trial = self._attempt(first, trial.plan, self._dump_to)
        seconds |= self._run(trial.compilation, trial.remaining_passes, self._dump_to)
        report = build_report(trial.compilation, seconds, summary)
        return Program(trial.compilation, report, self._sources, trial.simulations, self._batches)

    def _tuned_and_checked(self, first: Trial) -> tuple[Trial, Summary]:
        """Return the trial that reaches any `snr_goal` and passes the check, and its summary."""
        trial, options, snr_db, checked = first, first.plan.options, None, None
        if options.snr_goal is not None:
            trial, snr_db = reach_goal(trial, functools.partial(self._attempt, trial))
        # A model from PT2E has all its scales. Others may leave most of them to the quantizer.
        if self._quantize and options.check and not self._from_pt2e:
            trial, checked = check_and_mend(trial, functools.partial(self._attempt, trial))
        assert trial.quantizer.summary
        return trial, replace(trial.quantizer.summary, snr_db=snr_db, check=checked)

    def _attempt(self, earlier: Trial, plan: Plan, dump_to: Path | None = None) -> Trial:
        """Compile by another plan, as far as the quantized graphs."""
        quantizer = Quantizer(self._target, plan.options, self._prequantized, plan.adjustments)
        if plan.options is earlier.plan.options:
            quantizer.reuse_rounded_weights(earlier.quantizer)
        return self._up_to_quantize(plan, quantizer, dump_to)[0]

    def _up_to_quantize(
        self, plan: Plan, quantizer: Quantizer, dump_to: Path | None
    ) -> tuple[Trial, dict[str, float]]:
        compilation, passes = prepare(self._target, self._import, quantizer, **self._settings)
        seconds = self._run(compilation, passes.up_to("quantize"), dump_to)
        trial = Trial(plan, compilation, quantizer, passes.after("quantize"), self._examples)
        return trial, seconds

    def _run(
        self, compilation: Compilation, passes: Pipeline[Compilation], dump_to: Path | None
    ) -> dict[str, float]:
        """Run some passes with the user's checks, and return the seconds of each."""
        check = bool(dump_to or os.environ.get("LOWERDECK_CHECK"))
        return passes.run(compilation, check=check, dump_to=dump_to)

    def _import(self, compilation: Compilation) -> None:
        compilation.module, examples = self._sources.import_(self._converters)
        self._examples.update(examples)
        if self._needs_adoption:
            self._adopt(compilation.module)
        compilation.examples_by_method = examples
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
