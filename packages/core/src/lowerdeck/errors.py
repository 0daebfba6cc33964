"""The exceptions and warnings that Lowerdeck raises."""

__all__ = [
    "FormatError",
    "InvalidGraphError",
    "LowerdeckError",
    "PluginWarning",
    "UnsupportedError",
]


class LowerdeckError(Exception):
    """The base class of every error that Lowerdeck raises on purpose."""


class UnsupportedError(LowerdeckError):
    """The model cannot be compiled for the target. The message lists each operator at fault."""


class InvalidGraphError(LowerdeckError):
    """A graph breaks a rule of the IR. The fault is in a pass or a plugin, not in the model."""


class FormatError(LowerdeckError):
    """A file is damaged, or is not of the expected format."""


class PluginWarning(UserWarning):
    """A plugin cannot be used, and Lowerdeck goes on without it."""
