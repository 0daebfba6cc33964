"""Settings that belong to one target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import click

from lowerdeck.errors import LowerdeckError


@dataclass(frozen=True)
class Option:
    """A key of `compile(options=...)`, and of `--option` on the command line."""

    name: str
    type: click.ParamType[Any]
    """Checks a Python value, and converts the command line's text."""
    help: str
    default: Any = None


def resolve_options(
    target: str, declared: Sequence[Option], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Every declared option, checked, with defaults for those that are not given."""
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
