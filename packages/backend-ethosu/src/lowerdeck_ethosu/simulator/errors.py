"""The simulator's errors."""

from lowerdeck import LowerdeckError


class SimulationError(LowerdeckError):
    """A command stream does what the NPU would not allow, or what the simulator does not model."""


def not_modelled(what: str) -> SimulationError:
    return SimulationError(f"{what}, which the simulator does not model")
