"""Names the output of `compile` after its format, and refuses a name that suggests another."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from lowerdeck import plugins

if TYPE_CHECKING:
    from lowerdeck.backend import Target


def format_suffixes(target: Target) -> dict[str | None, str]:
    """Return the suffix of each of a target's formats, by name. The default format is first.

    The only format of a target without the option `format` has the name None.
    """
    default = next((each.default for each in target.options if each.name == "format"), None)
    names = (default, *target.formats)
    return {name: plugins.find_serializer(target.in_format(name)).suffix for name in names}


def output_path(target: Target, format: str | None, output: Path | None, model: Path) -> Path:
    """Return `output`, or without one, the model's path with the suffix of the chosen format."""
    suffixes = format_suffixes(target)
    default = next(iter(suffixes))
    chosen = format or default
    if chosen not in suffixes:
        # The compile refuses this option, and lists the values that it takes.
        return output or model.with_suffix(suffixes[default])
    if output is None:
        return model.with_suffix(suffixes[chosen])
    for other, suffix in suffixes.items():
        if other != chosen and output.suffix.lower() in (suffix, f".{other}"):
            raise click.UsageError(
                f"{output} is named like the format `{other}`, but `{chosen}` would be written to "
                f"it. Give `-O format={other}`, or name the output "
                f"{output.with_suffix(suffixes[chosen])}."
            )
    return output
