"""DMA copies: contiguous ones, and on U85 strided ones whose rows can be chosen by indices."""

from collections.abc import Callable

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.state import State, Step

_INDEX_BYTES = 4


def dma(state: State, operand: int) -> Step:
    registers = state.registers
    axes, length = registers.get("dma_axes", 1), registers["dma_length"]
    planes = registers["dma_planes"] if axes == 3 else 1
    rows = registers["dma_rows"] if axes >= 2 else 1
    gathers, scatters = registers.get("source_is_indexed"), registers.get("destination_is_indexed")
    if operand:
        raise not_modelled(f"it gives a DMA the operand {operand}")
    if min(planes, rows, length) < 1:
        raise not_modelled("it has an empty DMA")
    if gathers and scatters:
        raise not_modelled("it indexes both the source and the destination of a DMA")
    source, destination = (
        _side(state, name, (planes, rows, length)) for name in ("source", "destination")
    )
    if not gathers and not scatters:
        return lambda: np.copyto(destination, source)
    picked = _picked_rows(state, planes, rows)

    def copy_indexed() -> None:
        if gathers:
            destination[...] = source[picked()]
        else:
            destination[picked()] = source

    return copy_indexed


def _side(state: State, name: str, shape: tuple[int, int, int]) -> Array:
    """Return the source's or the destination's bytes, by plane and row.

    If that side is indexed, the view has every row that an index may choose.
    """
    registers, (planes, rows, length) = state.registers, shape
    address, writes = registers[f"{name}_base"], name == "destination"
    if registers.get(f"{name}_is_indexed"):
        rows = registers["index_max"] + 1
    if registers[f"{name}_is_internal"]:
        if not writes or planes * rows > 1:
            raise not_modelled("it uses the NPU's internal memory for something other than a table")
        return state.tables.destination(address, length).reshape(shape)
    plane_stride = registers[f"{name}_plane_stride"] if planes > 1 else 0
    row_stride = registers[f"{name}_row_stride"] if rows > 1 else 0
    layout = (planes, rows, length), (plane_stride, row_stride, 1)
    return state.memory.view(registers[f"{name}_region"], address, *layout, writes=writes)


def _picked_rows(state: State, planes: int, rows: int) -> Callable[[], tuple[Array, Array]]:
    registers = state.registers
    skip, last = registers["index_plane_skip"] if planes > 1 else 0, registers["index_max"]
    layout = (planes, rows), (rows * _INDEX_BYTES + skip, _INDEX_BYTES)
    indices = state.memory.view(registers["index_region"], registers["index_base"], *layout, "<i4")

    def picked() -> tuple[Array, Array]:
        if (outside := indices[(indices < 0) | (indices > last)]).size:
            raise SimulationError(f"an index is {outside[0]}, and must be from 0 to {last}")
        return np.arange(planes)[:, None], indices.copy()

    return picked
