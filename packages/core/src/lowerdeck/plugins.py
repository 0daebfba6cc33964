"""Looks up what the installed plugins register: targets, lowerings, formats, runners, commands.

The functions import the classes that they check for only when they are called, because
`lowerdeck --help` asks for the plugins' commands and must not import torch.
"""

from __future__ import annotations

import difflib
import functools
import re
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import click

from lowerdeck.errors import LowerdeckError
from lowerdeck.plugin_manager import CORE, PluginManager

if TYPE_CHECKING:
    from lowerdeck.backend import Compilation, LoweringTable, Runner, Serializer, Target
    from lowerdeck.frontend import Converter
    from lowerdeck.passes import Pipeline

__all__ = ["find_serializer", "find_target"]

Item = TypeVar("Item")


@functools.cache
def manager() -> PluginManager:
    """Return the plugin manager. `manager().register(module)` adds a plugin without installing."""
    plugins = PluginManager()
    plugins.load_installed()
    return plugins


def targets() -> dict[str, Target]:
    """Return every plugin's targets, by name."""
    return _merge("target", _targets_by_plugin())


def serializers() -> dict[str, Serializer]:
    """Return every plugin's serializers, by name."""
    from lowerdeck.backend import Serializer

    return _merge("serializer", _collect_named("register_serializers", Serializer))


def runners() -> list[Runner]:
    """Return every plugin's runners. Those of two plugins may have the same name."""
    return [runner for offered in _runners_by_plugin().values() for runner in offered.values()]


def commands(built_in: Collection[str]) -> dict[str, click.Command]:
    """Return every plugin's subcommands, by name. None may take a name in `built_in`."""
    return _merge("command", _collect_named("register_commands", click.Command), built_in)


def converters() -> dict[str, Converter]:
    """Return every plugin's converters, by the name of the PyTorch operator."""
    from lowerdeck.frontend import Converter

    return _merge("operator", _collect_named("register_operators", Converter))


def lowerings(target: Target) -> LoweringTable:
    """Return the table of the lowerings that all plugins offer for a target."""
    from lowerdeck.backend import Lowering, LoweringTable

    entries: list[Lowering] = []
    for plugin, call in manager().callers("register_lowerings").items():
        with manager().isolating(plugin, "its hook `register_lowerings`"):
            results = call(target=target)
            entries += [_checked(each, Lowering) for result in results for each in result]
    return LoweringTable(target.rules, entries)


def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> Pipeline[Compilation]:
    """Return the pipeline with the plugins' edits. A plugin that fails halfway leaves none."""
    from lowerdeck.passes import Pass, Pipeline

    for plugin, call in manager().callers("edit_pipeline").items():
        with manager().isolating(plugin, "its hook `edit_pipeline`"):
            draft = Pipeline(pipeline)
            call(target=target, pipeline=draft)
            pipeline = Pipeline(_checked(each, Pass) for each in draft)
    return pipeline


def find_target(name: str) -> Target:
    """Return the target of this name, or raise an error that lists the installed ones."""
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
    raise _not_found(" ".join(lines))


def find_serializer(target: Target) -> Serializer:
    """Return the serializer that a target names."""
    if found := serializers().get(target.serializer):
        return found
    raise _not_found(f"No plugin has `{target.serializer}`, the serializer of {target.name}.")


def find_runner(target: Target) -> Runner:
    """Return the runner that a target names, from the target's own plugin if that has one."""
    owners = [plugin for plugin, names in _targets_by_plugin().items() if target.name in names]
    offers = _runners_by_plugin()
    for plugin in (*owners, *offers):
        if found := offers.get(plugin, {}).get(target.runner):
            return found
    raise _not_found(f"No plugin has `{target.runner}`, the runner of {target.name}.")


def _not_found(message: str) -> LowerdeckError:
    """Build an error that also lists the plugins set aside, since one may have what is missing."""
    return LowerdeckError("\n".join([message, *manager().problems]))


def _targets_by_plugin() -> dict[str, dict[str, Target]]:
    from lowerdeck.backend import Target

    return _collect_named("register_targets", Target)


def _runners_by_plugin() -> dict[str, dict[str, Runner]]:
    from lowerdeck.backend import Runner

    return _collect_named("register_runners", Runner)


def _collect_named(hook: str, kind: type[Item]) -> dict[str, dict[str, Item]]:
    """Call a hook that registers named items, and return them by plugin and then by name."""
    offers = {}
    for plugin, call in manager().callers(hook).items():
        with manager().isolating(plugin, f"its hook `{hook}`"):
            offers[plugin] = {
                _checked(name, str): _checked(item, kind)
                for result in call()
                for name, item in _with_names(result)
            }
    return offers


def _with_names(result: Any) -> Iterable[tuple[Any, Any]]:
    """Pair each item of a hook's result with its key in the mapping, or else with its own name."""
    if isinstance(result, Mapping):
        return result.items()
    return [(getattr(item, "name", ""), item) for item in result]


def _checked(item: object, kind: type[Item]) -> Item:
    if not isinstance(item, kind):
        raise TypeError(f"expected a {kind.__name__}, but got {item!r}")
    return item


def _merge(
    noun: str, offers: Mapping[str, Mapping[str, Item]], reserved: Collection[str] = ()
) -> dict[str, Item]:
    """Merge the plugins' items by name, and set aside each plugin that claims a taken name.

    A contested name goes to the package that is named after it, or else to the first in
    alphabetical order.
    """
    claims = [(plugin, name) for plugin, items in offers.items() for name in items]
    owners, losers = dict.fromkeys(reserved, CORE), set()
    for plugin, name in sorted(claims, key=lambda claim: (-_name_match(*claim), claim)):
        if plugin in losers:
            continue
        if name in owners and owners[name] not in losers:
            losers.add(plugin)
            manager().set_aside(
                plugin,
                f"it claims the {noun} `{name}`, which {owners[name]} already has. Rename the "
                f"{noun}, or uninstall one of the two.",
            )
        else:
            owners[name] = plugin
    merged = {name: offers[plugin][name] for plugin, name in claims if plugin not in losers}
    return dict(sorted(merged.items()))


def _name_match(plugin: str, name: str) -> int:
    """Return the length of `acme` if a plugin of `lowerdeck-acme` claims `acme-2`, and else 0."""
    package, claimed = (
        re.sub(r"[\W_]", "", text.lower()).removeprefix(CORE)
        for text in (plugin.partition(":")[0], name)
    )
    return len(package) if claimed.startswith(package) else 0
