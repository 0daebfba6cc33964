"""Gets the source of each method, from one model or from a dict of them."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.aten.importer import import_program
from lowerdeck.frontend.aten.registry import Converter
from lowerdeck.frontend.capture.export import Examples, Model, module_examples, to_exported
from lowerdeck.frontend.python_state.find_phases import Behaviour, Explorer, Step
from lowerdeck.frontend.python_state.model_copy import Replica
from lowerdeck.frontend.small_sizes.comparison import SmallSizes
from lowerdeck.frontend.sources import Source, Sources
from lowerdeck.frontend.symbolic.sizes import declared_lows

Methods = Mapping[str, Model | Callable[..., Any]]


def to_sources(
    model: Model | Methods,
    inputs: Any,
    kwargs: Any,
    dynamic_shapes: Any,
    converters: Mapping[str, Converter],
) -> Sources:
    """With a dict of methods, each other argument is a dict by the same names, or None."""
    arguments = {"inputs": inputs, "kwargs": kwargs, "dynamic_shapes": dynamic_shapes}
    if not isinstance(model, Mapping):
        models: Methods = {"forward": model}
        columns = [{"forward": given} for given in arguments.values()]
    elif model and all(isinstance(name, str) and name for name in model):
        models = model
        columns = [dict(by_method(label, given, list(model))) for label, given in arguments.items()]
    else:
        raise LowerdeckError('Several methods are a dict by name: `{"encode": model.encode, ...}`.')

    def in_method(name: str, error: LowerdeckError) -> LowerdeckError:
        return type(error)(f"In the method `{name}`: {error}" if models is model else str(error))

    live: dict[str, Any] = {}
    to_trace: dict[str, tuple[Examples, Any]] = {}
    saved: dict[str, tuple[ExportedProgram, Examples | None]] = {}
    for name, each in models.items():
        args, keywords, shapes = (column.get(name) for column in columns)
        try:
            if _is_module_or_method(each):
                live[name], to_trace[name] = each, (module_examples(args, keywords), shapes)
            else:
                saved[name] = to_exported(each, args, keywords, shapes)  # type: ignore[arg-type]
        except LowerdeckError as error:
            raise in_method(name, error) from error.__cause__

    replica, behaviour, sources = None, Behaviour({}), {}
    if live:
        replica = Replica(live)
        check = functools.partial(_require_static_sizes, converters)
        behaviour = Explorer(replica, to_trace, check, in_method).explore()
    for name, (examples, shapes) in to_trace.items():
        steps = behaviour.steps[name]
        lows = declared_lows(steps[0].program, _minimums(live[name], examples, shapes))
        sources[name] = Source(steps, examples, SmallSizes(lows), is_module=True)
    phases = max(map(len, behaviour.steps.values()), default=1)
    by_name: dict[str, torch.Tensor] = {}
    for name, (program, stored_examples) in saved.items():
        shared = _sharing(program, by_name) if len(saved) > 1 else program
        steps = [Step(shared, next_phase=phase) for phase in range(phases)]
        sources[name] = Source(steps, stored_examples, SmallSizes(declared_lows(program)))
    return Sources({name: sources[name] for name in models}, behaviour, replica)


def by_method(label: str, given: Any, names: list[str]) -> Mapping[str, Any]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not set(given) <= set(names):
        raise LowerdeckError(
            f"With several methods, `{label}` is a dict by their names: {', '.join(names)}."
        )
    return given


def _is_module_or_method(model: Any) -> bool:
    return isinstance(model.__self__ if inspect.ismethod(model) else model, torch.nn.Module)


def _require_static_sizes(converters: Mapping[str, Converter], program: ExportedProgram) -> None:
    """Raise unless a program imports, with no shape that a carried number decides."""
    (graph,) = import_program(program, converters).graphs
    if any(value.type.depends_on_data for node in graph for value in node.outputs):
        raise UnsupportedError("A shape depends on the model's state.")


def _minimums(method: Any, examples: Examples, dynamic_shapes: Any) -> list[dict[int, int]]:
    """For each flat input, the declared minimum of each dynamic axis."""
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
