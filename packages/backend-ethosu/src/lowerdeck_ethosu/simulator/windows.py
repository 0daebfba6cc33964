"""Convolutions and pools: a window slides over the input, and fills the accumulators."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array, magnitude
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.output import scaling, with_output_stage
from lowerdeck_ethosu.simulator.state import ACCUMULATORS, Reader, State, Step
from lowerdeck_ethosu.simulator.weights import weights_of

_U55_POOLS = {0: "maximum", 1: "average", 2: "sum_of_channels"}
_U85_POOLS = _U55_POOLS | {3: "sum", 4: "nothing", 5: "minimum", 6: "argmax_x", 7: "argmax_y"}
_BEYOND_ALL_VALUES = 1 << 48
_ARGMAX_VALUE_BITS = 16
_KERNEL_AXES = 2, 3


@dataclass(frozen=True)
class _Window:
    """The geometry of a sliding window. Each pair is for the height and then the width."""

    positions: tuple[int, int]
    extent: tuple[int, int]
    """The kernel's size with its dilation."""
    stride: tuple[int, int]
    dilation: tuple[int, int]
    before: tuple[int, int]
    after: tuple[int, int]

    @staticmethod
    def of(state: State) -> "_Window":
        registers = state.registers
        return _Window(
            (registers["ofm_height"], registers["ofm_width"]),
            (registers["kernel_height"], registers["kernel_width"]),
            (registers["stride_y"], registers["stride_x"]),
            (registers["dilation_y"], registers["dilation_x"]),
            (registers["pad_top"], registers["pad_left"]),
            (registers["pad_bottom"], registers["pad_right"]),
        )

    @property
    def is_padded(self) -> bool:
        return any((*self.before, *self.after))

    def taps(self, axis: int) -> int:
        return (self.extent[axis] - 1) // self.dilation[axis] + 1

    def span(self, axis: int) -> int:
        return (self.positions[axis] - 1) * self.stride[axis] + self.extent[axis]

    def input_size(self, axis: int) -> int:
        """Derive the input's size along an axis, which no register holds."""
        return max(0, self.span(axis) - self.before[axis] - self.after[axis])

    def slide(self, values: Array, padding: int = 0) -> Array:
        """Return a view by output row, output column, kernel row, kernel column and channel."""
        height, width, depth = values.shape
        if self.is_padded:
            top, left = self.before
            padded = np.full((self.span(0), self.span(1), depth), padding, values.dtype)
            padded[top : top + height, left : left + width] = values
            values = padded
        values = np.ascontiguousarray(values)
        row, column, channel = values.strides
        steps = (*self.stride, *self.dilation)
        strides = [step * each for step, each in zip(steps, (row, column) * 2, strict=True)]
        shape = *self.positions, self.taps(0), self.taps(1), depth
        return np.ndarray(shape, values.dtype, values, 0, (*strides, channel))


def _input(state: State, window: _Window, depth: int) -> Reader:
    height, width, upscale = window.input_size(0), window.input_size(1), state.registers["upscale"]
    if not upscale:
        return state.input("ifm", (height, width, depth))
    read = state.input("ifm", (-(-height // 2), -(-width // 2), depth))

    def read_doubled() -> Array:
        doubled = read().repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
        if upscale == "zeros":
            doubled[1::2] = doubled[:, 1::2] = 0
        return doubled

    return read_doubled


def _accumulating(
    state: State,
    compute: Reader,
    combine: Callable[[Array, Array], Array] | None = np.add,
    is_scaled: bool = True,
) -> Step:
    """Return the step of an operation that fills the accumulators with `compute`.

    On U85 they can start from their earlier values or from a tensor, and the output can be
    withheld.
    """
    registers, held, shape = state.registers, state.held, state.output_shape
    bits, start = registers["accumulator_bits"], registers.get("accumulator_start")
    if start and not combine:
        raise not_modelled("it carries accumulators into an average or an argmax")
    earlier = None
    if start:
        earlier = state.kept(ACCUMULATORS, shape) if start == "kept" else state.input("ifm2", shape)

    def accumulate() -> Array:
        sums = combine(compute(), earlier()) if earlier and combine else compute()
        if sums.max() >= 1 << bits - 1 or sums.min() < -(1 << bits - 1):
            raise not_modelled(f"a sum of size {magnitude(sums)} overflows its {bits} bits")
        held[ACCUMULATORS] = sums
        return sums

    def only_accumulate() -> None:
        accumulate()

    if registers.get("withholds_output"):
        return only_accumulate
    if not is_scaled:
        return with_output_stage(state, accumulate)
    scale = scaling(state)
    return with_output_stage(state, lambda: scale(accumulate()))


def _require_at_most_16_bits(state: State) -> None:
    if (bits := state.registers["ifm_bits"]) > 16:
        raise SimulationError(f"its input has {bits} bits, and a convolution's at most 16")


def convolution(state: State, has_tensor_weights: int) -> Step:
    """Decode a convolution. It sums in floats that hold every partial sum, since BLAS is fast."""
    _require_at_most_16_bits(state)
    window, shape, depth = _Window.of(state), state.output_shape, state.registers["ifm_depth"]
    read = _input(state, window, depth)
    if not has_tensor_weights:
        weights = weights_of(state, (shape[2], window.taps(0), window.taps(1), depth), False)
    elif state.is_u85 and has_tensor_weights == 1 and window.extent == (1, 1):
        read_weights = state.input("ifm2", (1, shape[2], depth))
        weights = lambda: read_weights().astype(np.float64)  # noqa: E731
    else:
        raise not_modelled("it takes the weights of a window from a tensor")

    def convolve() -> Array:
        filters = weights().reshape(shape[2], -1)
        patches = window.slide(read().astype(filters.dtype)).reshape(-1, filters.shape[1])
        sums: Array = patches @ filters.T
        return sums.astype(np.int64).reshape(shape)

    return _accumulating(state, convolve)


def depthwise(state: State, operand: int) -> Step:
    _require_at_most_16_bits(state)
    if operand:
        raise not_modelled(f"it gives a depthwise convolution the operand {operand}")
    window, depth = _Window.of(state), state.registers["ofm_depth"]
    read = _input(state, window, depth)
    weights = weights_of(state, (depth, window.taps(0), window.taps(1), 1), True)

    def convolve() -> Array:
        filters = np.ascontiguousarray(weights()[..., 0].transpose(1, 2, 0))
        patches = window.slide(read().astype(filters.dtype))
        sums: Array = np.einsum("hwyxc,yxc->hwc", patches, filters)
        return sums.astype(np.int64)

    return _accumulating(state, convolve)


def pool(state: State, code: int) -> Step:
    modes = _U85_POOLS if state.is_u85 else _U55_POOLS
    if code not in modes:
        raise not_modelled(f"it has the pooling operation {code}")
    mode, shape = modes[code], state.output_shape
    if mode == "nothing":
        return _accumulating(state, lambda: np.zeros(shape, np.int64))
    window = _Window.of(state)
    if mode == "sum_of_channels":
        read = _input(state, window, state.registers["ifm_depth"])
        return _accumulating(state, lambda: window.slide(read()).sum((2, 3, 4))[..., None])
    read = _input(state, window, shape[2])
    if mode in ("maximum", "minimum"):
        extreme = np.maximum if mode == "maximum" else np.minimum
        padding = -_BEYOND_ALL_VALUES if mode == "maximum" else _BEYOND_ALL_VALUES
        return _accumulating(
            state,
            lambda: extreme.reduce(window.slide(read(), padding), _KERNEL_AXES),
            extreme,
            is_scaled=state.is_u85,
        )
    if mode in ("argmax_x", "argmax_y"):
        return _accumulating(state, lambda: _argmax(window, read(), mode == "argmax_x"), None)
    # Without padding, a U55 leaves an average's division to the output's scale.
    if mode == "average" and (state.is_u85 or window.is_padded):
        return _accumulating(state, lambda: _average(window, read()), None, is_scaled=state.is_u85)
    return _accumulating(state, lambda: window.slide(read()).sum(_KERNEL_AXES))


def _average(window: _Window, values: Array) -> Array:
    """Average each window. Padding does not count, and halves round away from zero."""
    sums = window.slide(values).sum(_KERNEL_AXES)
    counts = window.slide(np.ones_like(values[..., :1])).sum(_KERNEL_AXES)
    if not counts.all():
        raise not_modelled("it averages a window that lies wholly in the padding")
    averages: Array = np.sign(sums) * ((abs(sums) + counts // 2) // counts)
    return averages


def _argmax(window: _Window, values: Array, is_along_width: bool) -> Array:
    """Return the index of each window's first maximum, in the bits above those of the value."""
    patches = window.slide(values, -_BEYOND_ALL_VALUES)
    positions: Array = patches.max(axis=2 if is_along_width else 3).argmax(axis=2)
    return positions << _ARGMAX_VALUE_BITS
