"""Gets an exported program for each method, from one model or from a dict of them."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.export import Examples, Model, to_exported

Methods = Mapping[str, Model | Callable[..., Any]]


@dataclass(frozen=True)
class Source:
    """What one method is compiled from."""

    exported: ExportedProgram
    examples: Examples | None


def to_sources(
    model: Model | Methods, inputs: Any, kwargs: Any, dynamic_shapes: Any
) -> dict[str, Source]:
    """With a dict of methods, each other argument is a dict by the same names, or None."""
    if not isinstance(model, Mapping):
        return {"forward": Source(*to_exported(model, inputs, kwargs, dynamic_shapes))}
    if not model or not all(isinstance(name, str) and name for name in model):
        raise LowerdeckError('Several methods are a dict by name: `{"encode": model.encode, ...}`.')
    arguments = {"inputs": inputs, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}
    columns = [by_method(label, given, list(model)) for label, given in arguments.items()]
    sources: dict[str, Source] = {}
    by_name: dict[str, torch.Tensor] = {}
    for name, each in model.items():
        try:
            exported, examples = to_exported(_as_model(each), *(c.get(name) for c in columns))
        except LowerdeckError as error:
            raise type(error)(f"In the method `{name}`: {error}") from error
        is_live = callable(each) and not isinstance(each, ExportedProgram)
        sources[name] = Source(exported if is_live else _sharing(exported, by_name), examples)
    return sources


def by_method(label: str, given: Any, names: list[str]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not set(given) <= set(names):
        raise LowerdeckError(
            f"With several methods, `{label}` is a dict by their names: {', '.join(names)}."
        )
    return given


def _as_model(method: Any) -> Any:
    """A bound method of a module, as a module whose `forward` it is."""
    if not inspect.ismethod(method) or not isinstance(method.__self__, torch.nn.Module):
        return method
    # It shares the module's tensors and layers, under the same paths.
    twin = copy.copy(method.__self__)

    @functools.wraps(method)
    def forward(*args: Any, **kwargs: Any) -> Any:
        # The method may itself call the module's own `forward`.
        del twin.forward
        try:
            return method.__func__(twin, *args, **kwargs)
        finally:
            twin.forward = forward

    twin.forward = forward
    return twin


def _sharing(exported: ExportedProgram, by_name: dict[str, torch.Tensor]) -> ExportedProgram:
    """A saved program has lost its link to the model, so equal names and values stand for that."""

    def shared(name: str, own: Any) -> Any:
        if not isinstance(own, torch.Tensor):
            return own
        first = by_name.setdefault(name, own)
        is_alike = (first.dtype, first.stride()) == (own.dtype, own.stride())
        return first if is_alike and torch.equal(first, own) else own

    twin = copy.copy(exported)
    twin._state_dict = {name: shared(name, own) for name, own in exported.state_dict.items()}
    twin._constants = {name: shared(name, own) for name, own in exported.constants.items()}
    return twin
