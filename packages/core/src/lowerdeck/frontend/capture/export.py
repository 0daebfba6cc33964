"""Gets an `ExportedProgram` from whatever the user has: a module, a program or a `.pt2` file."""

import contextlib
import io
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.capture.lost_assertions import export_with_assertions
from lowerdeck.frontend.capture.pt2_files import load_program
from lowerdeck.frontend.capture.symbolic_shapes import export_with_symbolic_shapes
from lowerdeck.frontend.capture.vmap import without_vmap
from lowerdeck.ir.origin import user_frame

Model = torch.nn.Module | ExportedProgram | str | os.PathLike[str]
Examples = tuple[tuple[Any, ...], dict[str, Any]]

TORCH_LOCK = threading.RLock()
"""Held while compiling, because export patches `nn.Module`, builtins and torch's settings."""

# Advice for the most common export failures, keyed by a pattern in the error's text.
_ADVICE = {
    r"Cache\b.*not a known type": "Turn the cache off (`use_cache=False`), or use a static cache.",
    r"GuardOnDataDependent.*Size-like symbols: u": (
        "Python code tests a size that a tensor's values decide. Leave out a test for an empty "
        "selection, since compiled operators take empty tensors. Else use `torch.cond`, or state "
        "what always holds with `torch._check`."
    ),
    r"data-dependent|GuardOnDataDependent": (
        "Python control flow depends on a tensor's values. Use `torch.where` or `torch.cond`."
    ),
    r"Constraints violated|specialized it to": (
        "The model does not allow these dynamic shapes. Narrow the `Dim`, or make that axis static."
    ),
    r"missing \d+ required|takes .* positional|too many positional|unexpected keyword": (
        "The example inputs must match the arguments of `forward`."
    ),
}


def load_exported(
    model: object, inputs: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[ExportedProgram, Examples | None]:
    """Return an already exported model, given as a program or a path, and any example inputs."""
    examples = None if inputs is None and kwargs is None else _as_examples(inputs, kwargs)
    if not isinstance(model, ExportedProgram | str | os.PathLike):
        raise LowerdeckError(
            f"Cannot compile a {type(model).__name__}. Give a torch.nn.Module, an ExportedProgram "
            "or the path of a .pt2 file; for several methods, a dict of those or of bound methods."
        )
    if dynamic_shapes is not None:
        raise LowerdeckError(
            "An exported program's shapes are already fixed. Pass `dynamic_shapes` to "
            "`torch.export.export`, or compile the module itself."
        )
    program = model if isinstance(model, ExportedProgram) else load_program(Path(model))
    stored = program.example_inputs
    with TORCH_LOCK:
        program = without_vmap(program)
    return program, examples or (_as_examples(*stored) if stored else None)


def module_examples(inputs: Any, kwargs: Mapping[str, Any] | None) -> Examples:
    """Return copies of the example arguments, or raise if there are none."""
    if inputs is None and kwargs is None:
        raise LowerdeckError("A module needs example inputs: `ld.compile(model, (x,), ...)`.")
    return _as_examples(inputs, kwargs)


def _as_examples(inputs: Any, kwargs: Mapping[str, Any] | None) -> Examples:
    if inputs is None or isinstance(inputs, torch.Tensor):
        inputs = () if inputs is None else (inputs,)
    if not isinstance(inputs, tuple | list):
        raise LowerdeckError(
            f"The example inputs must be a tuple of the model's arguments, not a "
            f"{type(inputs).__name__}. Keyword arguments go in `kwargs=`."
        )
    # Given one tensor twice, torch.export would wire both uses to one input.
    args, keywords = pytree.tree_map_only(
        torch.Tensor, lambda tensor: tensor.detach().clone(), (tuple(inputs), dict(kwargs or {}))
    )
    return args, keywords


def export_module(
    model: torch.nn.Module, examples: Examples, dynamic_shapes: Any
) -> ExportedProgram:
    """Trace one call. Export changes the model meanwhile, so pass a copy of the user's."""

    @_stderr_unless_failing()
    def export() -> ExportedProgram:
        return without_vmap(torch.export.export(model, *examples, dynamic_shapes=dynamic_shapes))

    with TORCH_LOCK:
        try:
            return export_with_symbolic_shapes(lambda: export_with_assertions(export))
        except Exception as error:
            raise LowerdeckError(_explain_failure(error)) from error


class _HeldBack:
    """A text stream that buffers what its own thread writes, and passes on what others write."""

    def __init__(self, stream: Any) -> None:
        self.held = io.StringIO()
        self._stream, self._thread = stream, threading.get_ident()

    def write(self, text: str) -> Any:
        is_held = threading.get_ident() == self._thread and not self.held.closed
        return (self.held if is_held else self._stream).write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def _stderr_unless_failing() -> Iterator[None]:
    """Discard stderr if the block fails: torch prints the partial graph, which buries the cause."""
    stream: Any = _HeldBack(sys.stderr)
    with stream.held:
        with contextlib.redirect_stderr(stream):
            yield
        if sys.stderr and stream.held.tell():
            sys.stderr.write(stream.held.getvalue())


def _explain_failure(error: Exception) -> str:
    """Return the message for a failed export: its cause, the user's source line, and advice."""
    cause = f"{type(error).__name__}: {str(error).strip()}"
    lines = [
        "torch.export could not trace the model.",
        *(f"  {line}" for line in cause.splitlines()[:12]),
    ]
    frames = traceback.extract_tb(error.__traceback__)
    frontend = Path(__file__).parents[1]
    others = [frame for frame in frames if not Path(frame.filename).is_relative_to(frontend)]
    if frame := user_frame("".join(traceback.format_list(others))):
        lines.append(f"At {frame}: {frame.code}")
    advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, cause, re.DOTALL))
    lines.append(next(advice, "Check that `model(*inputs)` runs, and then that it exports."))
    return "\n".join(lines)
