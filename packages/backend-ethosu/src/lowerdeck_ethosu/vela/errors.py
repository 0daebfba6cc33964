"""The ways in which a call of Vela fails."""

from lowerdeck import LowerdeckError


class VelaError(Exception):
    """Vela refused a graph, or crashed on it. The message names no part of the model."""


class TimeLimitError(LowerdeckError):
    """Vela ran out of time. It is no `VelaError`, since searching for its cause takes as long."""
