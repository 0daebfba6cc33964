"""The cost figures behind `tune_for="arm"`: instructions of XNNPACK's float32 NEON kernels.

Each figure is a slope or an intercept of the instructions that single layers of several sizes take
in ExecuTorch 1.5.1, under QEMU as a Cortex-A76 and as a Cortex-A710, which differ by under 4%.
`phone/counting.py` takes such counts, and `tests/test_arm_counts.py` holds the estimates to them.
Instructions are not time: they leave out caches, memory and threads.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lowerdeck_xnnpack.speed.cost import Processor

_TILE_ROWS, _TILE_COLUMNS = 6, 8
"""The matrix kernels compute whole tiles of this many pixels and output channels."""
_PER_TILE = 80
_PER_STEP = 15.7
"""The instructions that add one input channel's products to a tile."""
_PER_TAP = 32
"""What the indirect matrix kernel adds to a tile for each tap, to fetch its rows' addresses."""
_SINGLE_ROW_SHARE = 0.24
"""A matrix of one row has a kernel of its own, whose tile takes this share of the instructions."""

_DEPTHWISE_KERNELS = {3: 3.7, 4: 4.4, 9: 7.7, 25: 20}
"""The instructions for one result, by the most taps that each depthwise kernel takes."""
_PER_DEPTHWISE_PIXEL_AND_TAP = 6.5
"""A depthwise kernel fetches the address of each of its taps once for all of a pixel's channels."""

_PER_COPIED_ELEMENT, _PER_COPIED_RUN = 1.2, 35
_PER_JOINED_RUN = 100
"""A run that is sliced and then joined takes 70 instructions, or about 250 from a strided slice."""

PER_PRODUCT = _PER_STEP / (_TILE_ROWS * _TILE_COLUMNS)
"""The instructions in the cost model's unit, which is one product in a large matrix product."""


@dataclass(frozen=True)
class _Arm(Processor):
    """A processor whose estimates follow the tiles of its kernels, and leave out caches."""

    def time_of_convolution(self, pixels: int, filters: Sequence[int], has_window: bool) -> float:
        outputs, *window, channels = filters
        taps = math.prod(window)
        per_tile = _PER_TILE + taps * (channels * _PER_STEP + has_window * _PER_TAP)
        rows = _SINGLE_ROW_SHARE if pixels == 1 else math.ceil(pixels / _TILE_ROWS)
        tiles = rows * math.ceil(outputs / _TILE_COLUMNS)
        return tiles * per_tile / PER_PRODUCT + self.per_node

    def time_of_depthwise(self, pixels: int, channels: int, taps: int) -> float:
        most = min((each for each in _DEPTHWISE_KERNELS if each >= taps), default=None)
        if most is None:
            # XNNPACK then runs the indirect matrix kernel once for each channel.
            one = self.time_of_convolution(pixels, (1, taps, 1), has_window=True) - self.per_node
            return channels * one + self.per_node
        per_pixel = channels * _DEPTHWISE_KERNELS[most] + most * _PER_DEPTHWISE_PIXEL_AND_TAP
        return pixels * per_pixel / PER_PRODUCT + self.per_node

    def time_of_copies(self, elements: int, runs: int, parts: int = 1) -> float:
        joins = int(parts > 1)
        per_run = _PER_JOINED_RUN if joins else _PER_COPIED_RUN
        instructions = (1 + joins) * _PER_COPIED_ELEMENT * elements + per_run * runs
        return instructions / PER_PRODUCT + self.per_node * (parts + joins)


ARM = _Arm(
    per_moved_element=0.87 / PER_PRODUCT,
    # A product's instructions include those that load its weight.
    per_weight=0,
    per_streamed_weight=0,
    per_node=850 / PER_PRODUCT,
)
