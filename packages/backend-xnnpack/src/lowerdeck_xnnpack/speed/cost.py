"""A rough cost model for choosing between the equal forms of a layer.

Its unit is the time of one multiply-accumulate in a large float matrix product.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

_LARGE_LAYER, _CACHED_WEIGHTS = 1 << 16, 1 << 19
_PIXELS_PER_TILE = 7
WIDE_TILE, NARROW_TILE = 32, 16
"""The output channels that each of the two AVX-512 matrix kernels computes at once."""
_NEARLY_FULL = 1.01
_DEPTHWISE_LANES = 16
"""A pixel of a depthwise convolution takes at least as long as this many channels."""


@dataclass(frozen=True)
class Processor:
    """The cost figures of a family of processors. The defaults were fitted with AVX-512."""

    per_window_product: float = 1.05
    """The cost of a float product in a convolution that is not pointwise."""
    per_moved_element: float = 6
    """The cost of reading or writing an element outside a matrix product."""
    per_weight: float = 8
    """The cost of reading a weight. Weights outgrow the cache, so each call reads from memory."""
    per_streamed_weight: float = 24
    """What a weight of a large convolution costs in addition. A model with such layers outgrows
    every cache, and the kernels do not prefetch.
    """
    per_reread_weight: float = 3
    """The cost of reading a weight again, for each tile of pixels, if the cache has not kept it."""
    per_node: float = 40_000
    """The fixed cost of a node, which is mostly waking and joining threads."""
    copying_in_cache: tuple[float, float] = (5, 200)
    """The costs of a small copy: for each element, and for each contiguous run of elements."""
    copying_in_memory: tuple[float, float] = (16, 600)
    """The same costs for a copy of more than `cached_elements`."""
    cached_elements: int = 200_000
    tiles: tuple[int, int] = (WIDE_TILE, NARROW_TILE)
    """The output channels that the wide and the narrow matrix kernel compute at once."""
    per_narrow_product: float = 1.2
    """The cost of a product in the narrow kernel."""
    may_add_channels: bool = False
    """Whether a layer may fill a wide tile with more channels. On a phone that only adds work."""

    def for_layer(self, weights: int) -> "Processor":
        """Return the figures for the parts of a convolution with this many weights."""
        streaming = self.per_streamed_weight * (weights >= _LARGE_LAYER)
        return replace(self, per_weight=self.per_weight + streaming)

    def time_of(
        self, products: float = 0, moved: float = 0, weights: float = 0, nodes: int = 1
    ) -> float:
        """Estimate a time. `moved` counts the elements read or written outside a matrix product."""
        reading = self.per_moved_element * moved + self.per_weight * weights
        return products + reading + self.per_node * nodes

    def time_of_convolution(self, pixels: int, filters: Sequence[int], has_window: bool) -> float:
        """Estimate the time of a dense float convolution. Without a window, it is pointwise."""
        weights = math.prod(filters)
        products = pixels * math.prod(filters[1:]) * self._lanes(filters[0], has_window)
        products *= self.per_window_product if has_window else 1
        rereads = max(weights - _CACHED_WEIGHTS, 0) * (math.ceil(pixels / _PIXELS_PER_TILE) - 1)
        return (
            self.time_of(products, pixels * filters[0], weights) + self.per_reread_weight * rereads
        )

    def _lanes(self, outputs: int, has_window: bool) -> float:
        """Return the cost of one product for each output channel, with the tiles' empty lanes."""
        wide, narrow = (math.ceil(outputs / tile) * tile for tile in self.tiles)
        # A pointwise layer takes the narrow kernel as soon as that leaves fewer lanes empty.
        saves_lanes = narrow < wide and wide > _NEARLY_FULL * outputs
        is_narrow = outputs < self.tiles[0] or (saves_lanes and not has_window)
        return narrow * self.per_narrow_product if is_narrow else wide

    def time_of_depthwise(self, pixels: int, channels: int, taps: int) -> float:
        """Estimate the time of a float depthwise convolution."""
        return self.time_of(moved=(taps + 1) * pixels * max(channels, _DEPTHWISE_LANES))

    def time_of_copies(self, elements: int, runs: int, parts: int = 1) -> float:
        """Estimate the time to fill a tensor. With several parts, each is sliced, then joined."""
        is_cached = elements <= self.cached_elements
        per_element, per_run = self.copying_in_cache if is_cached else self.copying_in_memory
        joins = int(parts > 1)
        copying = (1 + joins) * per_element * elements + per_run * runs
        return copying + self.per_node * (parts + joins)


ANY = Processor()

AVX2 = Processor(
    per_window_product=2,
    per_moved_element=4,
    per_streamed_weight=16,
    per_node=20_000,
    tiles=(16, 8),
    per_narrow_product=1.9,
    may_add_channels=True,
)
"""The stock runtime's AVX2 convolution kernel is slow, as it spills an accumulator to memory.
Its matrix kernel for 8 output channels has about half the rate of the one for 16.

Products take twice as long as with AVX-512, so whatever else takes as long costs less in this unit.
"""
