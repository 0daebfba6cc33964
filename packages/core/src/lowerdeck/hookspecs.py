"""The hooks that a plugin implements. Plugins are modules in the entry-point group `lowerdeck`.

A plugin module is imported whenever Lowerdeck starts, so it should import the rest of its package
inside its hooks. It sets `LOWERDECK_INTERFACE` to the version of this interface that it was written
for.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    import click

    from lowerdeck.backend import Compilation, Lowering, Runner, Serializer, Target
    from lowerdeck.frontend import Converter
    from lowerdeck.passes import Pipeline

__all__ = [
    "edit_pipeline",
    "hookimpl",
    "register_commands",
    "register_lowerings",
    "register_operators",
    "register_runners",
    "register_serializers",
    "register_targets",
]

INTERFACES = range(1, 2)
"""The versions that plugins may be written for. A new hook or argument makes a new version."""

hookimpl = pluggy.HookimplMarker("lowerdeck")
_hookspec = pluggy.HookspecMarker("lowerdeck")


@_hookspec
def register_targets() -> Iterable[Target]:  # type: ignore[empty-body]
    """Return the plugin's targets."""


@_hookspec
def register_lowerings(target: Target) -> Iterable[Lowering] | None:
    """Return lowerings, with their support rules, for a target of this plugin or of another."""


@_hookspec
def register_serializers() -> Iterable[Serializer]:  # type: ignore[empty-body]
    """Return file formats, which targets refer to by name."""


@_hookspec
def register_runners() -> Iterable[Runner]:  # type: ignore[empty-body]
    """Return ways to execute saved files, which targets refer to by name."""


@_hookspec
def register_operators() -> Mapping[str, Converter]:  # type: ignore[empty-body]
    """Return converters for PyTorch operators, by names such as `mylib::blur`."""


@_hookspec
def register_commands() -> Iterable[click.Command]:  # type: ignore[empty-body]
    """Return subcommands for the command line."""


@_hookspec
def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    """Insert or remove passes, by name, before a compile for `target`.

    A backend marks the edits to its own targets `tryfirst`, so that others find those passes.
    """
