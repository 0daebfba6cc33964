"""Methods that take no input and return fixed values, by which a runner learns about a model."""

import numbers
from collections.abc import Collection, Mapping
from typing import Any

import torch

from lowerdeck.errors import LowerdeckError

Constant = bool | int | float | str
ConstantMethods = Mapping[str, tuple[Constant, ...]]
"""The results of each constant method, by its name. A list gives one result for each item."""

_INT64 = torch.iinfo(torch.int64)


def resolve_constant_methods(given: Any, other_methods: Collection[str]) -> ConstantMethods:
    """Check `compile`'s argument `constant_methods`, and return each method's flat results."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name for name in given):
        raise LowerdeckError(
            '`constant_methods` is a dict by name, such as `{"get_max_seq_len": 128}`.'
        )
    for name in given:
        if name in other_methods:
            raise LowerdeckError(
                f"The constant method `{name}` has the name of one of the model's. Rename either."
            )
    return {name: _results(name, value) for name, value in given.items()}


def _results(name: str, value: Any) -> tuple[Constant, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_constant(name, item) for item in items)


def _constant(name: str, item: Any) -> Constant:
    """Return an item as a plain Python value. NumPy's numbers and integer enums are converted."""
    if isinstance(item, bool | str):
        return item
    if isinstance(item, numbers.Integral):
        if not _INT64.min <= int(item) <= _INT64.max:
            raise LowerdeckError(
                f"The constant method `{name}` returns {item}, which does not fit in int64."
            )
        return int(item)
    if isinstance(item, numbers.Real):
        return float(item)
    way_out = " Convert it with `.tolist()`." if hasattr(item, "tolist") else ""
    raise LowerdeckError(
        f"The constant method `{name}` holds a value of type {type(item).__name__}. It can return "
        f"a number, a bool, a string, or a flat list of those.{way_out}"
    )
