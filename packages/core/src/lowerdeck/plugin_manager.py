"""Loads the installed plugins and calls their hooks, so that a fault in one spares the others.

A plugin that cannot work is set aside: it is unregistered, with a `PluginWarning` that says why.
"""

from __future__ import annotations

import contextlib
import pkgutil
import warnings
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import TYPE_CHECKING, Any

import pluggy
from packaging.requirements import Requirement

from lowerdeck import hookspecs
from lowerdeck.errors import PluginWarning
from lowerdeck.hookspecs import hookimpl

if TYPE_CHECKING:
    from lowerdeck.backend import Backend, Compilation, Lowering, Runner, Serializer, Target
    from lowerdeck.passes import Pipeline

CORE = "lowerdeck"
"""The name of core's distribution, and of the entry-point group."""


class PluginManager(pluggy.PluginManager):
    """A pluggy manager that calls one plugin at a time, so that each fault has a known source."""

    def __init__(self) -> None:
        super().__init__(CORE)
        self.add_hookspecs(hookspecs)
        self.problems: list[str] = []
        """A message for each plugin that was set aside."""

    def load_installed(self) -> None:
        """Register each installed plugin under the name `<distribution>:<entry point>`."""
        for entry in metadata.entry_points(group=CORE):
            assert entry.dist
            name = f"{entry.dist.name}:{entry.name}"
            with self.isolating(name, "loading it"):
                if problem := _core_mismatch(entry.dist) or _interface_mismatch(entry.load()):
                    self.set_aside(name, problem)
                else:
                    module = entry.load()
                    is_backend = hasattr(module, "LOWERDECK_BACKEND")
                    self.register(_BackendPlugin(module) if is_backend else module, name)

    def callers(self, hook: str) -> dict[str, pluggy.HookCaller]:
        """Return a caller of `hook` for each plugin that implements it, by the plugin's name.

        The plugins are in alphabetical order, except for those marked `tryfirst` or `trylast`.
        """
        implementations = sorted(getattr(self.hook, hook).get_hookimpls(), key=_calling_order)
        return {
            each.plugin_name: self.subset_hook_caller(
                hook, [other.plugin for other in implementations if other.plugin is not each.plugin]
            )
            for each in implementations
        }

    @contextlib.contextmanager
    def isolating(self, name: str, action: str) -> Iterator[None]:
        """Run a plugin's code. If it raises or exits, set the plugin aside and carry on."""
        try:
            yield
        except (Exception, SystemExit) as error:
            failure = f"{action} raised {type(error).__name__}: {error}"
            self.set_aside(name, f"{failure}. Repair, upgrade or uninstall it.")

    def set_aside(self, name: str, problem: str) -> None:
        """Unregister a plugin, and warn the user of the problem."""
        if self.has_plugin(name):
            self.unregister(name=name)
        self.problems.append(f"The plugin {name} is not used: {problem}")
        warnings.warn(self.problems[-1], PluginWarning, stacklevel=2)


class _BackendPlugin:
    """The hooks of a module that sets `LOWERDECK_BACKEND`, together with the module's own hooks."""

    def __init__(self, module: Any) -> None:
        vars(self).update(vars(module))
        self._location: str = module.LOWERDECK_BACKEND

    def _backend(self) -> Backend:
        # Importing a backend imports torch, so it waits until a hook needs the backend.
        backend: Backend = pkgutil.resolve_name(self._location)
        return backend

    def _serializes(self, target: Target) -> bool:
        return any(each.name == target.serializer for each in self._backend().serializers)

    @hookimpl(specname="register_targets")
    def backend_targets(self) -> Sequence[Target]:
        return self._backend().targets

    @hookimpl(specname="register_serializers")
    def backend_serializers(self) -> Sequence[Serializer]:
        return self._backend().serializers

    @hookimpl(specname="register_runners")
    def backend_runners(self) -> Sequence[Runner]:
        return self._backend().runners

    @hookimpl(specname="register_lowerings")
    def backend_lowerings(self, target: Target) -> Sequence[Lowering]:
        if not self._serializes(target):
            return ()
        lowerings = self._backend().lowerings
        return lowerings(target) if callable(lowerings) else lowerings

    @hookimpl(specname="edit_pipeline", tryfirst=True)
    def backend_passes(self, target: Target, pipeline: Pipeline[Compilation]) -> None:
        if self._serializes(target) and (edit := self._backend().edit_pipeline):
            edit(pipeline)


def _calling_order(implementation: pluggy.HookImpl) -> tuple[bool, int, str]:
    """Return a sort key. A backend edits its pipeline before others can remove what it needs."""
    is_backend_edit = implementation.tryfirst and isinstance(implementation.plugin, _BackendPlugin)
    priority = implementation.trylast - implementation.tryfirst
    return not is_backend_edit, priority, implementation.plugin_name


def _core_mismatch(distribution: metadata.Distribution) -> str | None:
    """Return the problem if a distribution requires another version of core than is installed."""
    installed = metadata.version(CORE)
    for needed in map(Requirement, distribution.requires or ()):
        if needed.name == CORE and not needed.specifier.contains(installed, prereleases=True):
            return f"it needs {needed}, but {installed} is installed. Upgrade the older of the two."
    return None


def _interface_mismatch(plugin: object) -> str | None:
    """Return the problem if a plugin was written for a hook interface that core does not offer."""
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
