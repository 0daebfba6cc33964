"""Runs Ethos-U command streams in NumPy. It models results only, not timing or waits."""

from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.machine import Machine, Simulator

__all__ = ["Machine", "SimulationError", "Simulator"]
