"""Runs Ethos-U command streams in NumPy. It models results only, not timing or waits."""

from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.machine import Simulator

__all__ = ["SimulationError", "Simulator"]
