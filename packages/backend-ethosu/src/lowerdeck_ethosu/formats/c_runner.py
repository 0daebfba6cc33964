"""Runs a folder of C on the host, with the simulator behind the call of Arm's driver."""

import ctypes
from importlib import resources
from typing import Any

from lowerdeck.backend import Runner
from lowerdeck.c_folder import FolderFormat
from lowerdeck_ethosu.formats.host_driver import HostDriver

C_FILES = resources.files(__package__) / "c"

_SIMULATE = ctypes.CFUNCTYPE(
    ctypes.c_int,
    *(ctypes.c_void_p, ctypes.c_int),
    *(ctypes.POINTER(ctypes.c_uint64), ctypes.POINTER(ctypes.c_size_t), ctypes.c_int),
)
"""The type of `ld_simulate` in host_driver.c."""


def connect_simulator(library: ctypes.CDLL) -> object:
    """Point the host's driver at the simulator, and return the callback, which must stay alive."""
    driver = HostDriver()

    def simulate(commands: int, size: int, bases: Any, sizes: Any, count: int) -> int:
        regions = [(bases[i], sizes[i]) for i in range(count)]
        return 0 if driver.invoke((commands, size), regions) else -1

    callback = _SIMULATE(simulate)
    pointer = ctypes.c_void_p.in_dll(library, "ld_simulate")
    pointer.value = ctypes.cast(callback, ctypes.c_void_p).value
    return callback


FORMAT = FolderFormat(
    "ethos-u-c",
    connect_simulator,
    (C_FILES / "host_driver.c").read_text(encoding="ascii"),
    takes_stored_integers=True,
)
RUNNER = Runner("ethos-u-c-host", FORMAT.open, FORMAT.accepts)
