"""Lookup tables, which a DMA loads into 2 KB of the NPU's internal memory."""

from collections.abc import Callable

import numpy as np

from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.simulator.arithmetic import Array
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled

SLOT_BYTES = 256

_BYTES = 2048
_FRACTION_BITS = 7
_INTERNAL_KILOBYTES = {32: 16, 64: 16, 128: 24, 256: 48, 512: 48}
"""The internal memory of one U55 or U65 core, by MAC count. Tables lie at its end."""


def table_bytes(index_type: str, entry_type: str) -> int:
    return _BYTES if index_type == "int16" else 256 * np.dtype(entry_type).itemsize


class TableMemory:
    def __init__(self, npu: Npu) -> None:
        self._data = np.zeros(_BYTES, np.uint8)
        self._start = 0 if npu.family == "u85" else _INTERNAL_KILOBYTES[npu.macs] * 1024 - _BYTES
        self._is_shared = npu.macs <= 64
        self._is_loaded = np.zeros(_BYTES, bool)
        """Which bytes hold a table, at the command that is being decoded."""

    def leave_unused(self) -> None:
        """Record that an operation uses no table. The two smallest NPUs then overwrite theirs."""
        if self._is_shared:
            self._is_loaded[:] = False

    def destination(self, address: int, length: int) -> Array:
        start = address - self._start
        if start < 0 or start + length > _BYTES:
            raise not_modelled(
                f"it writes bytes {address} to {address + length} of the NPU's own memory, "
                "outside its tables"
            )
        self._is_loaded[start : start + length] = True
        return self._data[start : start + length]

    def lookup(self, offset: int, index_type: str, entry_type: str) -> Callable[[Array], Array]:
        """Return a function that applies the table at an offset."""
        size = table_bytes(index_type, entry_type)
        if self._is_loaded[offset : offset + size].sum() < size:
            raise SimulationError(f"it uses a table of {size} bytes that is not loaded")
        data, limits = self._data[offset : offset + size], np.iinfo(index_type)
        lowest, highest = limits.min, limits.max

        def entry_indices(values: Array) -> Array:
            if values.min() < lowest or values.max() > highest:
                raise not_modelled(f"it looks up a value outside {index_type} in a table")
            return values - lowest

        if index_type != "int16":
            entries = data.view(entry_type)
            return lambda values: entries[entry_indices(values)].astype(np.int64)
        bases, slopes = data.view("<i2").reshape(-1, 2).T

        def interpolate(values: Array) -> Array:
            segments, fractions = np.divmod(entry_indices(values), 1 << _FRACTION_BITS)
            fine: Array = bases[segments].astype(np.int64) << _FRACTION_BITS
            fine += slopes[segments] * fractions
            if entry_type == "int32":
                return fine
            return fine + (1 << _FRACTION_BITS - 1) >> _FRACTION_BITS

        return interpolate
