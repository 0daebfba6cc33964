"""Decodes weight streams, in the standard and the fast compression format."""

from collections.abc import Sequence

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array, signed
from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.state import Reader, State
from lowerdeck_ethosu.simulator.weight_order import Filters, U55Order, U85Order

_FAST_HEADER_BYTES = 32
_FAST_ZERO_POINT_AT, _FAST_PALETTE_AT = 104, 112
_PALETTE_ENTRIES, _PALETTE_ENTRY_BITS = 16, 9
_FLOAT32_INTEGERS = 1 << 24


def weights_of(state: State, shape: tuple[int, int, int, int], is_depthwise: bool) -> Reader:
    """Return a reader of weights, indexed by output channel, row, column and input channel.

    They are of the narrowest float type that holds every sum of products with the input exactly.
    """
    registers, decoded = state.registers, state.weights
    filters = Filters(
        shape,
        is_depthwise,
        registers["is_kernel_first"],
        registers["ifm_bits"],
        registers["block_depth"],
        (registers["dilation_y"], registers["dilation_x"]),
    )
    order: U55Order | U85Order
    if state.is_u85:
        order = U85Order(
            filters,
            state.npu.macs,
            registers["microblock_area"],
            (registers["stride_y"], registers["stride_x"]),
            registers["has_sparse_weights"],
            registers["has_fast_weights"],
        )
    else:
        order = U55Order(filters, state.npu.macs, registers.get("cores", 1))
    is_fast = registers.get("has_fast_weights", False)
    region = registers["weight_region"]
    streams = [
        state.memory.view(region, registers[f"weight{n}_base"], [registers[f"weight{n}_length"]])
        for n in range(order.streams)
    ]

    def read() -> Array:
        # A DMA may have changed these addresses, so the cache is keyed by the bytes.
        contents = tuple(stream.tobytes() for stream in streams)
        if (weights := decoded.get((order, contents))) is None:
            expand = _expand_fast if is_fast else _expand_standard
            weights = _as_floats(order.arrange(list(map(expand, contents))), filters.input_bits)
            decoded[order, contents] = weights
        return weights

    return read


def _as_floats(weights: Array, input_bits: int) -> Array:
    largest_sum = int(abs(weights).sum(axis=(1, 2, 3)).max()) << input_bits
    return weights.astype(np.float32 if largest_sum < _FLOAT32_INTEGERS else np.float64, order="C")


def _expand_standard(data: bytes) -> Array:
    """Decode the standard format with Vela's decoder, which aborts on some damaged streams."""
    from ethosu import mlw_codec

    weights: Sequence[int] = mlw_codec.decode(bytearray(data)) if data else []
    return np.fromiter(weights, np.int16, len(weights))


def _expand_fast(data: bytes) -> Array:
    """Decode the fast format: a header, then bytes or 2-bit or 4-bit indices into its palette."""
    if len(data) < _FAST_HEADER_BYTES:
        raise SimulationError(f"its weights have {len(data)} bytes, less than their header")
    header = int.from_bytes(data[:_FAST_HEADER_BYTES], "little")
    body = np.frombuffer(data, np.uint8, offset=_FAST_HEADER_BYTES)
    if header & 1:
        return body.view(np.int8).astype(np.int16) - signed(header >> _FAST_ZERO_POINT_AT, 8)
    entries = [
        header >> _FAST_PALETTE_AT + _PALETTE_ENTRY_BITS * n & (1 << _PALETTE_ENTRY_BITS) - 1
        for n in range(_PALETTE_ENTRIES)
    ]
    # An entry has its sign in its lowest bit.
    palette = np.array([-(entry >> 1) if entry & 1 else entry >> 1 for entry in entries], np.int16)
    index_bits = 2 if header & 2 else 4
    indices = body[:, None] >> np.arange(0, 8, index_bits, dtype=np.uint8) & (1 << index_bits) - 1
    weights: Array = palette[indices.ravel()]
    return weights
