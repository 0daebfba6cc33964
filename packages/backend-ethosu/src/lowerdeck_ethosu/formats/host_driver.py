"""Stands in for Arm's driver on the host: runs the simulator on memory that native code owns."""

import ctypes
from collections.abc import Sequence

import numpy as np

from lowerdeck_ethosu.simulator import Machine, SimulationError

Span = tuple[int, int]
"""The address of a block of this process's memory, and its size in bytes."""

_ALIGNMENT = 16
_MOST_MACHINES = 1024


class HostDriver:
    """Runs command streams at given addresses. Decoding one is slow, so each is decoded once."""

    def __init__(self) -> None:
        self._machines: dict[tuple[Span, ...], Machine] = {}

    def invoke(self, commands: Span, regions: Sequence[Span]) -> None:
        """Run a stream on its regions. Raises `SimulationError` where the driver or NPU would fail.

        The commands and the constants at an address must not change while this object lives.
        """
        key = commands, *regions
        if any(address % _ALIGNMENT for address, _ in key):
            raise SimulationError(f"The NPU's memory is not aligned to {_ALIGNMENT} bytes.")
        if key not in self._machines:
            if len(self._machines) == _MOST_MACHINES:
                self._machines.clear()
            arrays = [
                np.frombuffer((ctypes.c_uint8 * size).from_address(address), np.uint8)
                for address, size in regions
            ]
            self._machines[key] = Machine(ctypes.string_at(*commands), arrays)
        self._machines[key].run()
