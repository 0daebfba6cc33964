"""The options of a target, and the checking of the values that a user gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from lowerdeck.errors import LowerdeckError


@dataclass(frozen=True)
class Option:
    """An option of a target: a key of `compile(options=...)`, and of `--option` in the command."""

    name: str
    type: click.ParamType[Any]
    """The click type that checks a Python value, and converts the command line's text."""
    help: str
    default: Any = None


def resolve_options(
    target: str, declared: Sequence[Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a checked value for each declared option, or its default if none is given."""
    names = [option.name for option in declared]
    for name in given:
        if name not in names:
            known = f"Its options are {', '.join(names)}." if names else "It has no options."
            raise LowerdeckError(f"The target {target} has no option `{name}`. {known}")
    return {option.name: _checked(option, given.get(option.name)) for option in declared}


def _checked(option: Option, value: Any) -> Any:
    if value is None:
        return option.default
    try:
        return option.type.convert(value, None, None)
    except (click.BadParameter, TypeError) as error:
        raise LowerdeckError(
            f"The option `{option.name}` cannot be {value!r}: {error} {option.help}"
        ) from error
