"""The Ethos-U simulator, for tests that put it in the place of an NPU's driver."""

from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.machine import Machine

__all__ = ["Machine", "SimulationError"]
