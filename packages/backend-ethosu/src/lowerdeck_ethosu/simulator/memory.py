"""The memory regions that a stream addresses, and tensors as bounds-checked views of them."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array, signed
from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.registers import Registers

Shape = tuple[int, int, int]
"""Height, width and depth."""

CONSTANTS, SCRATCH, FAST_SCRATCH = 0, 1, 2

_NAMES = {CONSTANTS: "the constants", SCRATCH: "the scratch", FAST_SCRATCH: "the fast scratch"}
_BRICK = 16


class Memory:
    def __init__(self, regions: Mapping[int, Array]) -> None:
        self._regions = regions

    def view(
        self,
        region: int,
        address: int,
        shape: Sequence[int],
        strides: Sequence[int] = (1,),
        dtype: str = "u1",
        *,
        writes: bool = False,
    ) -> Array:
        """Return a view of elements that must lie inside a region. Strides are in bytes."""
        access = "writes" if writes else "reads"
        if region not in self._regions:
            raise SimulationError(
                f"it {access} region {region}, which the runtime does not provide"
            )
        if writes and region == CONSTANTS:
            raise SimulationError("it writes to the constants")
        data, start, end = self._regions[region], address, address + np.dtype(dtype).itemsize
        for size, stride in zip(shape, strides, strict=True):
            if stride < 0:
                start += (size - 1) * stride
            else:
                end += (size - 1) * stride
        if start < 0 or end > data.size:
            raise SimulationError(
                f"it {access} bytes {start} to {end} of {_NAMES[region]}, a region of "
                f"{data.size} bytes"
            )
        return np.ndarray(shape, dtype, data, address, strides)


def as_element(registers: Registers, name: str, bits: int, width: int = 16) -> int:
    """Interpret a register's bits as signed if the tensor `name` is signed."""
    return signed(bits, width) if registers[f"{name}_is_signed"] else bits & (1 << width) - 1


def zero_point(registers: Registers, name: str) -> int:
    return as_element(registers, name, registers[f"{name}_zero_point"])


def element_type(registers: Registers, name: str) -> str:
    return f"<{'i' if registers[f'{name}_is_signed'] else 'u'}{registers[f'{name}_bits'] // 8}"


class FeatureMap:
    """A tensor in up to four tiles, each either channels-last or in bricks of 16 channels."""

    def __init__(self, memory: Memory, registers: Registers, name: str, shape: Shape) -> None:
        self._shape = shape
        region, dtype = registers[f"{name}_region"], element_type(registers, name)
        size, row_stride = registers[f"{name}_bits"] // 8, registers[f"{name}_stride_y"]
        self._views: list[tuple[tuple[slice, slice, slice], Array]] = []
        runs = _channel_runs(registers, name, shape[2], size)
        for tile, rows, columns in _tiles(registers, name, shape):
            base = registers[f"{name}_base{tile}"]
            area = rows.stop - rows.start, columns.stop - columns.start
            for channels, offset, sizes, strides in runs:
                layout = (*area, *sizes), (row_stride, *strides)
                view = memory.view(region, base + offset, *layout, dtype, writes=name == "ofm")
                self._views.append(((rows, columns, channels), view))

    def read(self) -> Array:
        if len(self._views) == 1:
            return self._views[0][1].astype(np.int64, order="C").reshape(self._shape)
        values = np.empty(self._shape, np.int64)
        for place, view in self._views:
            values[place].reshape(view.shape)[...] = view
        return values

    def write(self, values: Array) -> None:
        """Store the values, truncated to the element type's low bits."""
        for place, view in self._views:
            view[...] = values[place].reshape(view.shape)


def _tiles(registers: Registers, name: str, shape: Shape) -> list[tuple[int, slice, slice]]:
    """Return each tile's number, rows and columns.

    Tiles 0 and 1 are the upper left and upper right ones, and 2 and 3 lie below them.
    """
    height, width, _ = shape
    if width <= registers[f"{name}_left_width"] and height <= registers[f"{name}_left_height"]:
        return [(0, slice(0, height), slice(0, width))] if height and width else []
    tiles = []
    edges = 0, min(width, registers[f"{name}_left_width"]), width
    for side, (left, right) in enumerate(itertools.pairwise(edges)):
        if left < right:
            upper = min(height, registers[f"{name}_{'right' if side else 'left'}_height"])
            tiles += [
                (tile, slice(top, bottom), slice(left, right))
                for tile, top, bottom in ((side, 0, upper), (side + 2, upper, height))
                if top < bottom
            ]
    return tiles


def _channel_runs(
    registers: Registers, name: str, depth: int, size: int
) -> list[tuple[slice, int, tuple[int, ...], tuple[int, ...]]]:
    """Split the channels into runs that are evenly spaced in memory.

    Each run is its channels, its byte offset, its sizes, and its strides from the width's on.
    """
    if not registers[f"{name}_in_bricks"]:
        return [(slice(depth), 0, (depth,), (registers[f"{name}_stride_x"], size))]
    brick_stride = registers[f"{name}_stride_c"]
    bricks, rest = divmod(depth, _BRICK)
    strides = _BRICK * size, brick_stride, size
    runs = [
        (slice(depth - rest), 0, (bricks, _BRICK), strides),
        (slice(depth - rest, depth), bricks * brick_stride, (1, rest), strides),
    ]
    return [run for run in runs if all(run[2])]
