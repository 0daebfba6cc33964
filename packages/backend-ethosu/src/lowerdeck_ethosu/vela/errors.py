"""The ways in which a call of Vela fails."""

from lowerdeck import LowerdeckError


class VelaError(Exception):
    """Vela refused a graph, or crashed on it. The message names no part of the model."""


class TimeLimitError(LowerdeckError):
    """Vela ran out of time. This is not a `VelaError`, which would start more runs as slow."""
