"""The errors that Lowerdeck raises on purpose."""


class LowerdeckError(Exception):
    """The base of every error that Lowerdeck raises on purpose."""


class UnsupportedError(LowerdeckError):
    """The target cannot take the model. The message lists every offender."""


class InvalidGraphError(LowerdeckError):
    """A graph breaks a rule of the IR: a fault in a pass or a plugin, not in the model."""


class FormatError(LowerdeckError):
    """A file is not what it claims to be."""


class PluginWarning(UserWarning):
    """A plugin cannot be used, and Lowerdeck goes on without it."""
