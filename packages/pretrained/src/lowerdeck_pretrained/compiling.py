"""`compile_pretrained`: the flow from a model's name to a verified program."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

import lowerdeck as ld
from lowerdeck import LowerdeckError, Program, UnsupportedError, plugins
from lowerdeck.backend import Target, shapes_are_static
from lowerdeck_pretrained import saving
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.comparison import Comparison, by_rounding_error
from lowerdeck_pretrained.tasks import find_task
from lowerdeck_pretrained.tasks.task import Request, Task

AnyPath = str | os.PathLike[str]


@dataclass(frozen=True)
class CompiledModel:
    """A pretrained model that `compile_pretrained` has compiled."""

    program: Program
    """The compiled program, with its report and its methods."""
    comparison: Comparison | None
    """How its results compare with those of `transformers`, unless that was left out."""
    description: Mapping[str, Any]
    """The model's name, its task, and a classifier's labels. `save` writes them as JSON."""
    side_files: Mapping[str, bytes] = field(repr=False)
    """The files of the tokenizer or the preprocessor, by name."""

    def save(self, path: AnyPath) -> list[Path]:
        """Write the file, with its side files and `<path>.json` beside it, and return their paths.

        If another model's side files are in the way, these get the file's name as a prefix, as in
        `model.tokenizer.json`. A failure leaves no partial output, and keeps any old one.
        """
        return saving.save(self.program, Path(path), self.side_files, self.description)

    def __str__(self) -> str:
        title = f"{self.description['model']}: {self.description['task']}"
        return "\n".join(map(str, filter(None, [title, self.program.report, self.comparison])))


@contextmanager
def _without_library_warnings() -> Iterator[None]:
    """Hide the library's advice on training and batching, which does not apply to a compile."""
    before = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(before)


@_without_library_warnings()
def compile_pretrained(
    model: AnyPath,
    target: str,
    *,
    quantize: str | None = None,
    calibration: AnyPath | Iterable[AnyPath] = (),
    context: int | None = None,
    options: Mapping[str, Any] | None = None,
    verify: bool = True,
    progress: Callable[[str], object] = lambda step: None,
) -> CompiledModel:
    """Compile a model from the Hugging Face hub or from a folder, as `lowerdeck pretrained` does.

    Args:
        model: A name on the hub, or a folder that `save_pretrained` wrote.
        target: The name of an installed target; `lowerdeck targets` lists them.
        quantize: One of the target's schemes, such as "dynamic-int8".
        calibration: Files or folders of typical inputs: text, images or WAV recordings.
        context: The most tokens that the file holds.
        options: The target's own settings, which its operator page lists.
        verify: Run the file beside `transformers`, and raise `LowerdeckError` unless it matches.
        progress: A function that is called with a line of text before each step.
    """
    paths = [calibration] if isinstance(calibration, str | os.PathLike) else list(calibration or ())
    chosen = plugins.find_target(target)
    _check_quantization(chosen, quantize, bool(paths))
    if context is not None and context < 2:
        raise LowerdeckError(f"The context is a number of tokens, at least 2, not {context}.")
    request = Request(context, list(map(Path, paths)), shapes_are_static not in chosen.rules)

    progress(f"Loading {model}")
    checkpoint = Checkpoint(model)
    task = _load_task(checkpoint, request)
    progress(f"Compiling {task.interface.summary}")
    with torch.no_grad():
        calls = task.calibration() if paths else None
    program = _compile(task, chosen, quantize, calls, options)
    comparison = None
    if verify:
        progress("Verifying against transformers")
        comparison = _verify(task, program, bool(paths))
    description: dict[str, Any] = {"model": checkpoint.name, "task": task.interface.summary}
    if task.interface.labels:
        description["labels"] = task.interface.labels
    return CompiledModel(program, comparison, description, checkpoint.side_files)


def _check_quantization(target: Target, name: str | None, has_calibration: bool) -> None:
    """Raise for a mistake in the scheme or its data, before any time is spent on a download."""
    schemes = {scheme.name: scheme for scheme in target.schemes}
    if name is None:
        if has_calibration:
            raise LowerdeckError("Calibration data serves to quantize. Give --quantize a scheme.")
    elif name not in schemes:
        raise LowerdeckError(
            f"{target.name} has no scheme {name!r}. It has {', '.join(schemes) or 'none'}."
        )
    elif schemes[name].activations and not has_calibration:
        raise LowerdeckError(
            f"The scheme {name} needs typical inputs. Give --calibration a text file, or a folder "
            "of images or of WAV files."
        )


@torch.no_grad()
def _load_task(checkpoint: Checkpoint, request: Request) -> Task:
    try:
        return find_task(checkpoint)(checkpoint, request)
    # These come from the model's own code, if it takes other inputs than the rest of its task.
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(
            f"{checkpoint.name} does not run as other models of its task do.\n"
            f"  {type(error).__name__}: {error}\n"
            "Wrap the model in a module of your own, and give that to `lowerdeck.compile`."
        ) from error


def _compile(
    task: Task,
    target: Target,
    scheme: str | None,
    calls: Mapping[str, Any] | None,
    options: Mapping[str, Any] | None,
) -> Program:
    methods, takes_methods = task.interface.methods, plugins.find_serializer(target).takes_methods
    if len(methods) > 1 and not takes_methods:
        raise UnsupportedError(
            f"This model needs the methods {' and '.join(methods)}, but a file for {target.name} "
            "holds only one. Compile it for a target that takes several, such as xnnpack."
        )
    return ld.compile(
        {name: method.module for name, method in methods.items()},
        {name: method.example for name, method in methods.items()},
        target.name,
        dynamic_shapes={name: method.dynamic_shapes for name, method in methods.items()},
        constant_methods=task.interface.constants if takes_methods else None,
        quantize=ld.Quantize(scheme, calls) if scheme else None,
        options=options,
    )


def _verify(task: Task, program: Program, is_calibrated: bool) -> Comparison:
    try:
        with torch.no_grad():
            results = task.results({name: method.run for name, method in program.methods.items()})
    except LowerdeckError as error:
        raise LowerdeckError(
            f"Cannot verify the compiled model. {error}\nWith --no-verify, it is not run."
        ) from error
    program.reset()
    is_quantized = program.report.quantization is not None
    comparison = task.measure(*results) if is_quantized else by_rounding_error(*results)
    if comparison.ok:
        return comparison
    advice = "To look into the difference, compile with --no-verify and run the file."
    if is_quantized:
        data = "more typical data" if is_calibrated else "typical data"
        advice = f"Choose a scheme with more bits, or give --calibration {data}."
    raise LowerdeckError(f"The compiled model {comparison}.\nNothing was written. {advice}")
