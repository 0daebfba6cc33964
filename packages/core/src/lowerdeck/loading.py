"""Keeps a compiled artifact loaded in its target's runner."""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lowerdeck import plugins
from lowerdeck.backend import Compilation, Session
from lowerdeck.errors import LowerdeckError
from lowerdeck.quantize import ConvertingSession
from lowerdeck.quantize.boundary import to_file
from lowerdeck.report import Profile


class Loader:
    """Saves an artifact to a temporary folder when it is first needed, and opens sessions on it."""

    def __init__(self, compilation: Compilation) -> None:
        assert compilation.artifact
        self.compilation = compilation
        self._artifact, self._target = compilation.artifact, compilation.target
        self._methods = compilation.module.methods
        self._has_state = bool(compilation.module.states)
        self._sessions: dict[str, Session] = {}

    @functools.cached_property
    def path(self) -> Path:
        """The path of a temporary copy of the artifact, which is deleted with this object."""
        self._folder = tempfile.TemporaryDirectory(prefix="lowerdeck-")
        path = Path(self._folder.name, "model" + plugins.find_serializer(self._target).suffix)
        self._artifact.save(path)
        return path

    def open(self) -> dict[str, Session]:
        """Open a new session for each method, from the initial state.

        The sessions take and return floats, even where the file's inputs and outputs are quantized.
        """
        sessions = plugins.find_runner(self._target).sessions(self.path)
        return {
            name: ConvertingSession(sessions[name], method.inputs, method.outputs)
            for name, method in self._methods.items()
        }

    def session(self, method: str) -> Session:
        """Return the method's session that keeps the program's state between calls."""
        if self._sessions and not self._sessions[method].is_alive:
            if self._has_state:
                raise LowerdeckError(
                    "The runtime's process ended, and the state with it. Call `reset()` to start "
                    "again."
                )
            self._sessions = {}
        self._sessions = self._sessions or self.open()
        return self._sessions[method]

    def reset(self) -> None:
        """Make the next call start from the initial state."""
        if self._has_state:
            self._sessions = {}

    def profile(self, name: str, inputs: Sequence[Any]) -> Profile:
        """Return a method's profile: the backend's estimate, or without one, a measurement."""
        if self._artifact.estimate:
            return Profile.estimated(self._artifact.estimate)
        if not (measure := plugins.find_runner(self._target).profile):
            raise LowerdeckError(
                f"A file for {self._target.name} has no cost until a toolchain compiles it for "
                "some device. Profile it there, or compile for a device's own target."
            )
        ports = self._methods[name].inputs
        stored = [to_file(port, x) for port, x in zip(ports, inputs, strict=True)]
        return Profile.measured(measure(self.path, self.compilation, name, stored))
