"""Runs Ethos-U command streams in NumPy. It is functional only: it has no timing and no waits."""

from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.machine import Simulator

__all__ = ["SimulationError", "Simulator"]
