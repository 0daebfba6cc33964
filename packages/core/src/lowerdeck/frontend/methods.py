"""Traces or loads each method of what the user gave to `compile`: one model, or a dict of them."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.aten.registry import Converter
from lowerdeck.frontend.capture.export import Examples, Model, load_exported, module_examples
from lowerdeck.frontend.python_state.find_phases import PhaseFinder, TracedModel, Transition
from lowerdeck.frontend.python_state.model_copy import ModelCopy
from lowerdeck.frontend.small_sizes.comparison import SmallSizes
from lowerdeck.frontend.sources import Source, Sources
from lowerdeck.frontend.symbolic.sizes import declared_lower_bounds

Methods = Mapping[str, Model | Callable[..., Any]]


def to_sources(
    model: Model | Methods,
    inputs: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    converters: Mapping[str, Converter],
) -> Sources:
    """Trace each module and load each saved program.

    If `model` is a dict of methods, then `inputs`, `kwargs` and `dynamic_shapes` are each None or a
    dict with the same keys.
    """
    arguments = {"inputs": inputs, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}
    if not isinstance(model, Mapping):
        models: Methods = {"forward": model}
        per_method: list[Mapping[str, Any]] = [{"forward": given} for given in arguments.values()]
    elif model and all(isinstance(name, str) and name for name in model):
        models = model
        per_method = [by_method(label, given, list(model)) for label, given in arguments.items()]
    else:
        raise LowerdeckError(
            'Give several methods as a dict by name: `{"encode": model.encode, ...}`.'
        )

    def in_method(name: str, error: LowerdeckError) -> LowerdeckError:
        return type(error)(f"In the method `{name}`: {error}" if models is model else str(error))

    modules: dict[str, Any] = {}
    to_trace: dict[str, tuple[Examples, Any]] = {}
    saved: dict[str, tuple[ExportedProgram, Examples | None]] = {}
    for name, each in models.items():
        args, keywords, shapes = (argument.get(name) for argument in per_method)
        try:
            if _is_module_or_method(each):
                modules[name], to_trace[name] = each, (module_examples(args, keywords), shapes)
            elif models is model and isinstance(each, int | float | list | tuple):
                raise LowerdeckError(
                    f"A fixed value is no model. Give it as `constant_methods={{{name!r}: ...}}`."
                )
            else:
                saved[name] = load_exported(each, args, keywords, shapes)
        except LowerdeckError as error:
            raise in_method(name, error) from error.__cause__

    model_copy, traced, sources = None, TracedModel({}), {}
    if modules:
        model_copy = ModelCopy(modules)
        traced = PhaseFinder(model_copy, to_trace, converters, in_method).find()
    for name, (examples, shapes) in to_trace.items():
        transitions, minimums = traced.transitions[name], _minimums(modules[name], examples, shapes)
        small_sizes = SmallSizes(declared_lower_bounds(transitions[0].program, minimums))
        sources[name] = Source(transitions, examples, small_sizes, is_module=True)
    phases = max(map(len, traced.transitions.values()), default=1)
    by_name: dict[str, torch.Tensor] = {}
    for name, (program, stored_examples) in saved.items():
        shared = _with_shared_tensors(program, by_name) if len(saved) > 1 else program
        # A saved program has no Python state, so it leaves the modules in whatever phase they are.
        transitions = [Transition(shared, next_phase=phase) for phase in range(phases)]
        small_sizes = SmallSizes(declared_lower_bounds(program))
        sources[name] = Source(transitions, stored_examples, small_sizes)
    return Sources({name: sources[name] for name in models}, traced, model_copy)


def by_method(label: str, given: Any, names: list[str]) -> Mapping[str, Any]:
    """Return an argument of `compile` as a dict by method name, or raise if it is not one."""
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not set(given) <= set(names):
        raise LowerdeckError(
            f"With several methods, `{label}` is a dict by their names: {', '.join(names)}."
        )
    return given


def _is_module_or_method(model: Any) -> bool:
    return isinstance(model.__self__ if inspect.ismethod(model) else model, torch.nn.Module)


def _minimums(method: Any, examples: Examples, dynamic_shapes: Any) -> list[dict[int, int]]:
    """Return, for each flat input, the declared minimum of each of its dynamic axes."""
    if not dynamic_shapes:
        return []
    function = method.forward if isinstance(method, torch.nn.Module) else method
    if hasattr(dynamic_shapes, "dynamic_shapes"):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(function, *examples)
    named = dict(inspect.signature(function).bind(*examples[0], **examples[1]).arguments)
    arguments = named if isinstance(dynamic_shapes, dict) else type(dynamic_shapes)(named.values())
    found: dict[int, dict[int, int]] = {}

    def note(path: Any, argument: Any, shape: Any) -> None:
        if isinstance(argument, torch.Tensor) and shape:
            axes = shape.items() if isinstance(shape, dict) else enumerate(shape)
            found[id(argument)] = {i: dim.min or 0 for i, dim in axes if hasattr(dim, "min")}

    _tree_map_with_path(note, arguments, dynamic_shapes, tree_name="inputs")
    return [found.get(id(argument), {}) for argument in pytree.tree_leaves(examples)]


def _with_shared_tensors(
    exported: ExportedProgram, by_name: dict[str, torch.Tensor]
) -> ExportedProgram:
    """Return a copy of a program that shares the tensors in `by_name`, and add its others there.

    Saved programs no longer know that they came from one model, so tensors with equal names and
    values are taken to be the same tensor.
    """

    def shared(name: str, own: Any) -> Any:
        if not isinstance(own, torch.Tensor):
            return own
        first = by_name.setdefault(name, own)
        is_alike = (first.dtype, first.stride()) == (own.dtype, own.stride())
        return first if is_alike and torch.equal(first, own) else own

    sharing = copy.copy(exported)
    sharing._state_dict = {name: shared(name, own) for name, own in exported.state_dict.items()}
    sharing._constants = {name: shared(name, own) for name, own in exported.constants.items()}
    return sharing
