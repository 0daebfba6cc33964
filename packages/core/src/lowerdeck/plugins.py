"""Finds the installed plugins, and what they register."""

from __future__ import annotations

import difflib
import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pluggy

from lowerdeck import hookspecs
from lowerdeck.errors import LowerdeckError

if TYPE_CHECKING:
    import click

    from lowerdeck.backend import LoweringTable, Runner, Serializer, Target
    from lowerdeck.frontend import Converter


@functools.cache
def manager() -> pluggy.PluginManager:
    """The one plugin manager. `manager().register(module)` adds a plugin that is not installed."""
    plugins = pluggy.PluginManager("lowerdeck")
    plugins.add_hookspecs(hookspecs)
    plugins.load_setuptools_entrypoints("lowerdeck")
    return plugins


def _by_name(kind: str, groups: Iterable[Iterable[Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for item in (item for group in groups for item in group):
        if found.setdefault(item.name, item) is not item:
            raise LowerdeckError(
                f"Two plugins register the {kind} `{item.name}`. Uninstall one of them."
            )
    return dict(sorted(found.items()))


def targets() -> dict[str, Target]:
    return _by_name("target", manager().hook.register_targets())


def serializers() -> dict[str, Serializer]:
    return _by_name("serializer", manager().hook.register_serializers())


def runners() -> dict[str, Runner]:
    return _by_name("runner", manager().hook.register_runners())


def commands() -> dict[str, click.Command]:
    return _by_name("command", manager().hook.register_commands())


def lowerings(target: Target) -> LoweringTable:
    from lowerdeck.backend import LoweringTable

    groups = manager().hook.register_lowerings(target=target)
    return LoweringTable(target.rules, (entry for group in groups for entry in group))


def converters() -> dict[str, Converter]:
    return {
        name: each for group in manager().hook.register_operators() for name, each in group.items()
    }


def find_target(name: str) -> Target:
    installed = targets()
    if isinstance(name, str) and name in installed:
        return installed[name]
    lines = [f"There is no target `{name}`." if name else "Name a target, with `target=`."]
    lines += [
        f"Did you mean `{close}`?"
        for close in difflib.get_close_matches(str(name).lower(), installed, n=1)
    ]
    lines.append(
        f"Installed targets: {', '.join(installed)}." if installed else "No backend is installed."
    )
    lines.append(
        "Each target comes from a backend package, named lowerdeck-<backend>: install the one "
        "that has it."
    )
    raise LowerdeckError(" ".join(lines))
