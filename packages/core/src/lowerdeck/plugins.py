"""Finds the installed plugins, and what they register.

A plugin that cannot work is set aside whole, with a `PluginWarning`, and the others carry on.
"""

from __future__ import annotations

import difflib
import functools
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib import metadata
from typing import TYPE_CHECKING, Any

import pluggy
from packaging.requirements import Requirement

from lowerdeck import hookspecs
from lowerdeck.errors import LowerdeckError, PluginWarning

if TYPE_CHECKING:
    import click

    from lowerdeck.backend import Compilation, LoweringTable, Runner, Serializer, Target
    from lowerdeck.frontend import Converter
    from lowerdeck.passes import Pipeline

_CORE = "lowerdeck"


class PluginManager(pluggy.PluginManager):
    """Installed plugins are registered as `<distribution>:<entry point>`."""

    def __init__(self) -> None:
        super().__init__(_CORE)
        self.add_hookspecs(hookspecs)
        self.problems: list[str] = []
        """Why each plugin was set aside."""

    def load_installed(self) -> None:
        for entry in metadata.entry_points(group=_CORE):
            assert entry.dist
            name = f"{entry.dist.name}:{entry.name}"
            try:
                if problem := _core_mismatch(entry.dist) or _interface_mismatch(entry.load()):
                    self.set_aside(name, problem)
                else:
                    self.register(entry.load(), name)
            except Exception as error:
                self.set_aside(name, _failure("loading it", error))

    def set_aside(self, name: str, problem: str) -> None:
        if self.has_plugin(name):
            self.unregister(name=name)
        self.problems.append(f"The plugin {name} is not used: {problem}")
        warnings.warn(self.problems[-1], PluginWarning, stacklevel=2)

    def ask_each(self, hook: str, **arguments: object) -> dict[str, Any]:
        """Each plugin's answer by its name. But for `tryfirst` and `trylast`, in their order."""
        answers = {}
        found = getattr(self.hook, hook).get_hookimpls()
        for each in sorted(found, key=lambda i: (i.trylast - i.tryfirst, i.plugin_name)):
            try:
                answer = each.function(*(arguments[name] for name in each.argnames))
                # A generator runs only now, and may fail as well as a function.
                is_whole = isinstance(answer, Mapping)
                answers[each.plugin_name] = answer if is_whole else list(answer or ())
            except Exception as error:
                self.set_aside(each.plugin_name, _failure(f"its hook `{hook}`", error))
        return answers


def _failure(action: str, error: Exception) -> str:
    return f"{action} raised {type(error).__name__}: {error}. Repair, upgrade or uninstall it."


def _core_mismatch(distribution: metadata.Distribution) -> str | None:
    installed = metadata.version(_CORE)
    for needed in map(Requirement, distribution.requires or ()):
        if needed.name == _CORE and not needed.specifier.contains(installed, prereleases=True):
            return f"it needs {needed}, but {installed} is installed. Upgrade the older of the two."
    return None


def _interface_mismatch(plugin: object) -> str | None:
    declared, offered = getattr(plugin, "LOWERDECK_INTERFACE", None), hookspecs.INTERFACES
    if not isinstance(declared, int):
        return (
            "it does not say which version of the hook interface it was written for. Upgrade it, "
            f"or set `LOWERDECK_INTERFACE = {offered[-1]}` in its module."
        )
    if declared in offered:
        return None
    outdated = "the plugin" if declared < offered[0] else "lowerdeck"
    return (
        f"it was written for version {declared} of the hook interface, and this Lowerdeck offers "
        f"{', '.join(map(str, offered))}. Upgrade {outdated}."
    )


@functools.cache
def manager() -> PluginManager:
    """The one plugin manager. `manager().register(module)` adds a plugin that is not installed."""
    plugins = PluginManager()
    plugins.load_installed()
    return plugins


def _is_named_after(plugin: str, name: str) -> bool:
    """Whether `lowerdeck-acme` is the package that users expect a name like `acme-2` from."""
    package, claimed = (re.sub(r"[\W_]", "", text.lower()) for text in (plugin.split(":")[0], name))
    return package.startswith(_CORE) and claimed.startswith(package.removeprefix(_CORE))


def _names_of(items: Iterable[Any]) -> dict[str, Any]:
    return {each.name: each for each in items}


def _by_name(
    kind: str,
    hook: str,
    named: Callable[[Any], Mapping[str, Any]] = _names_of,
    reserved: Collection[str] = (),
) -> dict[str, Any]:
    offers = {plugin: named(answer) for plugin, answer in manager().ask_each(hook).items()}
    owners = dict.fromkeys(reserved, _CORE)
    for plugin in sorted(offers, key=lambda p: not any(_is_named_after(p, n) for n in offers[p])):
        if taken := sorted(owners.keys() & offers[plugin].keys()):
            manager().set_aside(
                plugin,
                f"it claims the {kind} `{taken[0]}`, which {owners[taken[0]]} already has. Rename "
                f"the {kind}, or uninstall one of the two.",
            )
        else:
            owners |= dict.fromkeys(offers[plugin], plugin)
    return {name: offers[owners[name]][name] for name in sorted(owners.keys() - reserved)}


def targets() -> dict[str, Target]:
    return _by_name("target", "register_targets")


def serializers() -> dict[str, Serializer]:
    return _by_name("serializer", "register_serializers")


def runners() -> dict[str, Runner]:
    return _by_name("runner", "register_runners")


def commands(built_in: Collection[str]) -> dict[str, click.Command]:
    return _by_name("command", "register_commands", reserved=built_in)


def converters() -> dict[str, Converter]:
    return _by_name("operator", "register_operators", dict)


def lowerings(target: Target) -> LoweringTable:
    from lowerdeck.backend import LoweringTable

    groups = manager().ask_each("register_lowerings", target=target).values()
    return LoweringTable(target.rules, (entry for group in groups for entry in group))


def edit_pipeline(target: Target, pipeline: Pipeline[Compilation]) -> None:
    manager().ask_each("edit_pipeline", target=target, pipeline=pipeline)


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
    raise _with_problems(lines)


def find_serializer(target: Target) -> Serializer:
    if found := serializers().get(target.serializer):
        return found
    raise _with_problems([f"No plugin has `{target.serializer}`, the serializer of {target.name}."])


def find_runner(target: Target) -> Runner:
    if found := runners().get(target.runner):
        return found
    raise _with_problems([f"No plugin has `{target.runner}`, the runner of {target.name}."])


def _with_problems(sentences: Iterable[str]) -> LowerdeckError:
    """What is missing may be in a plugin that was set aside."""
    return LowerdeckError("\n".join([" ".join(sentences), *manager().problems]))
