"""The order in which each family stores its weights, and how to restore the filters from it.

A stream runs over blocks of output channels, blocks of input channels, and sub-kernels. Inside
those come microblocks, which are what the multipliers take at once, padded with zeros.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array
from lowerdeck_ethosu.simulator.errors import SimulationError

_SUB_KERNEL_EXTENT = 8
"""A larger kernel is split into sub-kernels of this height and width, dilation included."""
_INPUT_MICROBLOCK = 8
_CHANNELS_OF_A_CORE = 4
"""The cores of a U85 take turns, with this many output channels each."""


@dataclass(frozen=True)
class Filters:
    """The shape of a convolution's filters, and the settings that decide their stored order."""

    shape: tuple[int, int, int, int]
    """Output channels, rows, columns and input channels."""
    is_depthwise: bool
    is_kernel_first: bool
    input_bits: int
    block_depth: int
    dilation: tuple[int, int]

    def sub_kernels(self, axis: int) -> list[range]:
        return _blocks(self.shape[1 + axis], _SUB_KERNEL_EXTENT // self.dilation[axis])


def _blocks(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _group_count(count: int, size: int) -> int:
    return -(-count // size)


class _Reader:
    def __init__(self, stream: Array) -> None:
        self._stream, self._position = stream, 0

    def take(self, *shape: int) -> Array:
        start, self._position = self._position, self._position + math.prod(shape)
        if self._position > len(self._stream):
            raise SimulationError("its weight stream holds too few weights")
        return self._stream[start : self._position].reshape(shape)

    def finish(self, padding: int = 0) -> None:
        if len(self._stream) - self._position > padding:
            raise SimulationError(
                f"its weight stream holds {len(self._stream)} weights, and it uses {self._position}"
            )


def _place(
    weights: Array, block: Array, outputs: range, taps: Sequence[tuple[int, int]], inputs: range
) -> None:
    """Store a block, indexed by output channel, tap and input channel, without its padding."""
    rows, columns = zip(*taps, strict=True)
    place = slice(outputs.start, outputs.stop), rows, columns, slice(inputs.start, inputs.stop)
    weights[place] = block[: len(outputs), : len(taps), : len(inputs)]


@dataclass(frozen=True)
class U55Order:
    """The weight order of U55 and U65. With two cores, they take the output channels in turn."""

    filters: Filters
    macs: int
    cores: int

    @property
    def streams(self) -> int:
        return min(self.cores, self.filters.shape[0])

    def arrange(self, streams: Sequence[Array]) -> Array:
        weights = np.zeros(self.filters.shape, np.int16)
        for core, stream in enumerate(streams):
            block_depth = len(range(core, self.filters.block_depth, self.cores))
            self._fill(weights[core :: self.cores], _Reader(stream), max(1, block_depth))
        return weights

    def _fill(self, weights: Array, reader: _Reader, block_depth: int) -> None:
        filters = self.filters
        microblock = 4 if self.macs == 32 else 8
        input_block = 16 if filters.is_kernel_first or filters.input_bits == 16 else 32
        for outputs, inputs, rows, columns in itertools.product(
            _blocks(len(weights), block_depth),
            _blocks(filters.shape[3], input_block),
            filters.sub_kernels(0),
            filters.sub_kernels(1),
        ):
            taps = list(itertools.product(rows, columns))
            microblocks = _group_count(len(outputs), microblock)
            if filters.is_depthwise:
                stored = reader.take(microblocks, 4 * _group_count(len(taps), 4), microblock, 1)
                block = stored.transpose(0, 2, 1, 3)
            elif filters.is_kernel_first:
                together = 32 // filters.input_bits
                stored = reader.take(
                    _group_count(len(inputs), _INPUT_MICROBLOCK),
                    microblocks,
                    together * _group_count(len(taps), together),
                    microblock,
                    _INPUT_MICROBLOCK,
                )
                block = stored.transpose(1, 3, 2, 0, 4)
            else:
                slices = input_block // _INPUT_MICROBLOCK
                stored = reader.take(microblocks, len(taps), slices, microblock, _INPUT_MICROBLOCK)
                block = stored.transpose(0, 3, 1, 2, 4)
            block = block.reshape(microblocks * microblock, block.shape[2], -1)
            _place(weights, block, outputs, taps, inputs)
        reader.finish()


@dataclass(frozen=True)
class U85Order:
    """The weight order of U85."""

    filters: Filters
    macs: int
    microblock_area: int
    stride: tuple[int, int]
    is_sparse: bool
    is_fast: bool

    @property
    def streams(self) -> int:
        return 1 if self.is_fast else self._cores

    @property
    def _cores(self) -> int:
        return min(4, max(1, self.macs // 256))

    @property
    def _microblock(self) -> int:
        """The number of output channels in a microblock."""
        return max(_CHANNELS_OF_A_CORE * self._cores, self.macs // 8 // self.microblock_area)

    @property
    def _input_block(self) -> int:
        if self.filters.is_depthwise:
            return 1
        if self.filters.is_kernel_first:
            return 16
        if self.is_sparse:
            return 128 if self.filters.input_bits == 8 else 64
        return 32 if self.macs <= 256 and self._microblock == 16 else 64

    @property
    def _input_microblock(self) -> int:
        is_halved = self.filters.is_kernel_first and self.filters.input_bits == 16
        return min(8, self._input_block) if is_halved and not self.is_sparse else self._input_block

    @property
    def _input_run(self) -> int:
        """The number of adjacent weights that belong to one output channel."""
        return 1 if self.filters.is_depthwise else 16 if self.is_sparse else 8

    @property
    def _tap_group(self) -> tuple[int, int]:
        """The number of taps in a group, and the number of unused ones that follow it."""
        is_8_bit = self.filters.input_bits == 8
        if self.filters.is_depthwise:
            return 10, 0 if is_8_bit and self.macs <= 256 else 2 if self.macs <= 512 else 6
        if self.filters.is_kernel_first:
            return 5 if is_8_bit and not self.is_sparse else 10, 0
        return 1, 0

    def arrange(self, streams: Sequence[Array]) -> Array:
        filters, reader = self.filters, _Reader(self._merged(streams))
        weights = np.zeros(filters.shape, np.int16)
        input_blocks = _blocks(filters.shape[3], self._input_block)
        sub_kernels = [
            self._taps(rows, columns)
            for columns in filters.sub_kernels(1)
            for rows in filters.sub_kernels(0)
        ]
        for outputs in _blocks(filters.shape[0], filters.block_depth):
            for inputs, taps in itertools.product(input_blocks, sub_kernels):
                _place(
                    weights, self._block(reader, outputs, len(taps), inputs), outputs, taps, inputs
                )
            # Each block of outputs begins with the inputs that the one before it ended on.
            input_blocks.reverse()
        # The fast format is padded to 32 bytes, of up to four weights each.
        reader.finish(padding=127 if self.is_fast else 0)
        return weights

    def _merged(self, streams: Sequence[Array]) -> Array:
        """Merge the cores' weights into the order in which a single core would read them."""
        cores, turn = self._cores, _CHANNELS_OF_A_CORE * self._input_run
        if cores == 1:
            return streams[0]
        if self.is_fast:
            # One stream serves all cores, with a whole group of taps for each in turn.
            group = self._microblock * self._input_microblock * self._tap_group[0]
            whole = streams[0][: len(streams[0]) // group * group]
            by_core = whole.reshape(-1, cores, group // cores).transpose(1, 0, 2)
        elif len(set(map(len, streams))) > 1 or len(streams[0]) % turn:
            raise SimulationError("its cores' weight streams do not hold equal shares")
        else:
            by_core = np.stack(streams)
        return by_core.reshape(cores, -1, turn).transpose(1, 0, 2).ravel()

    def _taps(self, rows: range, columns: range) -> list[tuple[int, int]]:
        """Order a sub-kernel's taps: by phase of the stride, then in a zigzag along the rows."""
        follows_stride = self.filters.is_depthwise or self.filters.is_kernel_first
        down, across = self.stride if follows_stride else (1, 1)

        def phase(top: int, left: int) -> Iterator[tuple[int, int]]:
            for number, row in enumerate(rows[top::down]):
                for column in columns[left::across][:: -1 if number % 2 else 1]:
                    yield row, column

        return [tap for top in range(down) for left in range(across) for tap in phase(top, left)]

    def _block(self, reader: _Reader, outputs: range, taps: int, inputs: range) -> Array:
        group, unused = self._tap_group
        microblocks, groups = (
            _group_count(len(outputs), self._microblock),
            _group_count(taps, group),
        )
        stored = reader.take(
            _group_count(len(inputs), self._input_microblock),
            microblocks,
            groups,
            group + unused,
            self._input_microblock // self._input_run,
            self._microblock,
            self._input_run,
        )
        block = stored[:, :, :, :group].transpose(1, 5, 2, 3, 0, 4, 6)
        return block.reshape(microblocks * self._microblock, groups * group, -1)
