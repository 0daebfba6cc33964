"""The hooks that a plugin implements. A plugin is a module in the entry-point group `lowerdeck`.

The module sets `LOWERDECK_INTERFACE` to the version of this interface that it was written for. A
backend also sets `LOWERDECK_BACKEND` to the location of its `Backend`, such as
`"lowerdeck_acme.target:BACKEND"`, and then needs no hooks of its own.

Lowerdeck imports every plugin module when it starts, so a hook should import the rest of its
package only when it is called.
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

INTERFACES = range(1, 3)
"""The interface versions that core accepts. Version 2 added `LOWERDECK_BACKEND`."""

hookimpl = pluggy.HookimplMarker("lowerdeck")
"""The decorator that marks a function of a plugin module as the hook of the same name."""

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

    A backend's own edits come first, so other plugins can place their passes next to its passes.
    """
