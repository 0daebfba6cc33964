"""Gets an `ExportedProgram` from whatever the user has: a module, a program or a `.pt2` file."""

import contextlib
import io
import os
import re
import traceback
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.archive import load_program
from lowerdeck.ir.origin import user_frame

Model = torch.nn.Module | ExportedProgram | str | os.PathLike[str]
Examples = tuple[tuple[Any, ...], dict[str, Any]]

# What to do about the failures that users meet most, by a pattern in the failure's text.
_ADVICE = {
    r"Cache\b.*not a known type": "Turn the cache off (`use_cache=False`), or use a static cache.",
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
_RECURRENT_ADVICE = (
    "A recurrent layer cannot have a dynamic number of steps. Compile one step, or a fixed chunk, "
    "with the hidden state as inputs and outputs."
)


def to_exported(
    model: Model, inputs: Any, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[ExportedProgram, Examples | None]:
    """The exported program, and the example inputs if there are any."""
    examples = None if inputs is None and kwargs is None else _as_examples(inputs, kwargs)
    if isinstance(model, torch.nn.Module):
        if examples is None:
            raise LowerdeckError("A module needs example inputs: `ld.compile(model, (x,), ...)`.")
        return _export(model, examples, dynamic_shapes), examples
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
    return program, examples or (_as_examples(*stored) if stored else None)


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


def _export(model: torch.nn.Module, examples: Examples, dynamic_shapes: Any) -> ExportedProgram:
    # On a failure torch prints the partial graph, which buries the cause.
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()):
        warnings.simplefilter("always", UserWarning)
        try:
            program = torch.export.export(model, *examples, dynamic_shapes=dynamic_shapes)
        except Exception as error:
            raise LowerdeckError(_explain_failure(model, error)) from error
    for warning in caught:
        text = str(warning.message)
        if "assigned during export" in text:
            _refuse_lost_state(program, re.findall(r"self\.([\w.]+)", text))
        if "_flat_weights" not in text:
            warnings.warn_explicit(
                warning.message, warning.category, warning.filename, warning.lineno
            )
    return program


def _refuse_lost_state(program: ExportedProgram, assigned: list[str]) -> None:
    """Export freezes a plain attribute that `forward` both reads and rebinds."""
    read = {node.name for node in program.graph.find_nodes(op="placeholder") if node.users}
    for name, target in program.graph_signature.inputs_to_lifted_tensor_constants.items():
        if name in read and target in assigned:
            raise LowerdeckError(
                f"`forward` reads and assigns `self.{target}`, but torch.export keeps state only "
                "in buffers, so every call would start afresh. Declare it with `register_buffer`."
            )


def _explain_failure(model: torch.nn.Module, error: Exception) -> str:
    cause = f"{type(error).__name__}: {str(error).strip()}"
    lines = [
        "torch.export could not trace the model.",
        *(f"  {line}" for line in cause.splitlines()[:12]),
    ]
    frames = traceback.format_tb(error.__traceback__)[1:]
    if frame := user_frame("".join(frames)):
        lines.append(f"At {frame}: {frame.code}")
    is_recurrent = any(isinstance(module, torch.nn.RNNBase) for module in model.modules())
    if is_recurrent and re.search("Constraints violated|specialized it to", cause):
        lines.append(_RECURRENT_ADVICE)
    else:
        advice = (text for pattern, text in _ADVICE.items() if re.search(pattern, cause, re.DOTALL))
        lines.append(next(advice, "Check that `model(*inputs)` runs, and then that it exports."))
    return "\n".join(lines)
