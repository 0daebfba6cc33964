"""Stands in for Arm's driver on the host: runs the simulator on memory that native code owns."""

import ctypes
import sys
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

    def invoke(self, commands: Span, regions: Sequence[Span]) -> bool:
        """Run a stream on its regions, and return whether that succeeded.

        The commands and the constants at an address must not change while this object lives.
        """
        try:
            self._machine(commands, regions).run()
        except Exception as error:
            # An exception cannot pass through the native caller, so it goes to the worker's log.
            print(error, file=sys.stderr, flush=True)
            return False
        return True

    def _machine(self, commands: Span, regions: Sequence[Span]) -> Machine:
        key = commands, *regions
        if any(address % _ALIGNMENT for address, _ in key):
            raise SimulationError(f"The NPU's memory is not aligned to {_ALIGNMENT} bytes.")
        if key not in self._machines:
            if len(self._machines) == _MOST_MACHINES:
                self._machines.clear()
            arrays = [
                np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(address)), np.uint8)
                for address, size in regions
            ]
            self._machines[key] = Machine(ctypes.string_at(*commands), arrays)
        return self._machines[key]
