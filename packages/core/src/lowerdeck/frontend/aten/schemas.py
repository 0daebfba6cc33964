"""Reads what an operator's schema says about a call."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload


def bind(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return every argument of a call by name, in the schema's order, with defaults filled in."""
    return {
        name: args[position] if position < len(args) else kwargs.get(name, default)
        for position, (name, default, _) in enumerate(_parameters(op))
    }


def split(op: OpOverload, arguments: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Split bound arguments into the positional ones and the keyword-only ones."""
    parameters = _parameters(op)
    return (
        [arguments[name] for name, _, is_keyword in parameters if not is_keyword],
        {name: arguments[name] for name, _, is_keyword in parameters if is_keyword},
    )


@functools.cache
def _parameters(op: OpOverload) -> list[tuple[str, Any, bool]]:
    return [(a.name, a.default_value, a.kwarg_only) for a in op._schema.arguments]


@functools.cache
def written_arguments(op: OpOverload) -> list[str]:
    """Return the names of the arguments whose elements the operator overwrites."""
    if changes_only_metadata(op):
        return []
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def returns_view(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns)


def changes_only_metadata(op: OpOverload) -> bool:
    """Return whether an in-place operator changes only shape or strides, as `unsqueeze_` does.

    The exported graph reads such a call's result from then on, so it is imported as a plain view.
    """
    return torch.Tag.inplace_view in op.tags


@functools.cache
def name_as_view(op: OpOverload) -> str:
    """Return an operator's name, or its plain view's: `aten::t` for `t_` and for `t_copy`."""
    name: str = op._schema.name
    if changes_only_metadata(op) or torch.Tag.view_copy in op.tags:
        return name.removesuffix("_").removesuffix("_copy")
    return name


@functools.cache
def functional_variant(op: OpOverload) -> OpOverload | None:
    """Return the overload that returns what `op` writes: `add` for `add_` and for `add.out`."""
    namespace, _, name = op._schema.name.partition("::")
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, namespace), name, None)
    wanted = [str(a.type) for a in op._schema.arguments if not a.is_out]
    for overload in packet.overloads() if packet else ():
        candidate: OpOverload = getattr(packet, overload)
        schema = candidate._schema
        if not schema.is_mutable and [str(a.type) for a in schema.arguments] == wanted:
            return candidate
    return None
