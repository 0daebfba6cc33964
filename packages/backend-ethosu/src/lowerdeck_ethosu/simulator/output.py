"""The last stages of every operation: scaling, zero point, clipping, table, and storing."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array, Scale, signed
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.memory import FeatureMap, as_element, element_type, zero_point
from lowerdeck_ethosu.simulator.state import LAST_RESULT, Reader, State, Step
from lowerdeck_ethosu.simulator.tables import SLOT_BYTES, table_bytes

Stage = Callable[[Array], Array]

_RECORD_BYTES = 10
_INT32_RANGE = -(1 << 31), (1 << 31) - 1


def scaling(state: State) -> Stage:
    """Return the stage that scales accumulators, by one register or by a record per channel."""
    registers = state.registers
    if registers["has_global_scale"]:
        return state.scale("ofm")
    depth, rounding = registers["ofm_depth"], registers["ofm_rounding"]
    # The cores of a U65 take the channels in turn.
    cores = registers.get("cores", 1)
    records = [
        _records(state, core, len(range(core, depth, cores))) for core in range(min(cores, depth))
    ]
    # A record is a bias, a multiplier and a shift. These are the widths of the first two.
    bias_bytes, multiplier_bytes = (
        (5, 4) if not state.is_u85 else (4, 4) if registers["accumulator_bits"] == 32 else (6, 2)
    )
    shift_at = bias_bytes + multiplier_bytes

    def scale_each_channel(sums: Array) -> Array:
        table = np.empty((depth, _RECORD_BYTES), np.uint8)
        for core, own in enumerate(records):
            table[core::cores] = own
        biases = signed(table[:, :8].view("<i8")[:, 0], 8 * bias_bytes)
        multipliers = table[:, bias_bytes:shift_at].view(f"<u{multiplier_bytes}")[:, 0]
        shifts = table[:, shift_at] & 63
        return Scale(multipliers.astype(np.int64), shifts.astype(np.int64), rounding)(sums + biases)

    return scale_each_channel


def _records(state: State, core: int, channels: int) -> Array:
    registers = state.registers
    if (length := registers[f"scale{core}_length"]) < channels * _RECORD_BYTES:
        raise SimulationError(f"it has {length} bytes of scales for {channels} channels")
    place = registers["scale_region"], registers[f"scale{core}_base"]
    return state.memory.view(*place, (channels, _RECORD_BYTES), (_RECORD_BYTES, 1))


@dataclass(frozen=True)
class _Activation:
    zero_point: int
    limits: tuple[int, int] | None
    table: Stage | None = None

    def __call__(self, values: Array) -> Array:
        values = values + self.zero_point
        if self.limits:
            np.maximum(values, self.limits[0], out=values)
            np.minimum(values, self.limits[1], out=values)
        return self.table(values) if self.table else values


def _limits(state: State, dtype: str) -> tuple[int, int]:
    """Return the activation's range, limited to the range of `dtype`."""
    registers, whole = state.registers, np.iinfo(dtype)
    low, high = (
        as_element(registers, "ofm", registers[f"activation_{limit}"]) for limit in ("min", "max")
    )
    low, high = max(low, whole.min), min(high, whole.max)
    if low > high:
        raise not_modelled(f"it clips to the empty range from {low} to {high}")
    return low, high


def _u55_activation(state: State) -> _Activation:
    registers = state.registers
    slot, forced_bits = registers["table_slot"], registers["forced_bits"]
    stored_type = np.dtype(element_type(registers, "ofm")).name
    clipped_type = f"int{forced_bits}" if forced_bits else stored_type
    if slot is None:
        state.tables.leave_unused()
    if clipped_type in ("int32", "uint32") and slot is None:
        # A 32-bit output has neither a zero point nor an activation, unless a range is forced.
        return _Activation(0, _INT32_RANGE)
    table = None
    if slot is not None:
        if clipped_type not in ("int8", "uint8", "int16"):
            raise not_modelled(f"it looks {clipped_type} values up in a table")
        table = state.tables.lookup(slot * SLOT_BYTES, clipped_type, stored_type)
    return _Activation(zero_point(registers, "ofm"), _limits(state, clipped_type), table)


def _u85_activation(state: State) -> _Activation:
    registers = state.registers
    zero, types = zero_point(registers, "ofm"), registers["table_types"]
    clipped_type, table = element_type(registers, "ofm"), None
    if types:
        clipped_type = types[0]
        table = state.tables.lookup(registers["table_number"] * table_bytes(*types), *types)
    limits = None if registers["skips_clipping"] else _limits(state, clipped_type)
    return _Activation(zero, limits, table)


def _store(state: State) -> Callable[[Array], None]:
    registers, held = state.registers, state.held
    storage = registers.get("ofm_storage", "memory")
    if storage is None:
        return lambda values: None
    if storage == "chain":
        buffer, dtype = state.chain_buffer("ofm"), element_type(registers, "ofm")
        return lambda values: held.update({buffer: values.astype(dtype).astype(np.int64)})
    order, reversed_axis = registers.get("axis_order", (0, 1, 2)), registers.get("reversed_axis")
    height, width, depth = (state.output_shape[axis] for axis in order)
    output = FeatureMap(state.memory, registers, "ofm", (height, width, depth))
    if reversed_axis is None:
        return lambda values: output.write(values.transpose(order))
    return lambda values: output.write(np.flip(values, reversed_axis).transpose(order))


def with_output_stage(state: State, scaled: Reader) -> Step:
    """Return an operation's step: compute `scaled`, apply the activation, and store the result."""
    activate = _u85_activation(state) if state.is_u85 else _u55_activation(state)
    store, shape, held = _store(state), state.output_shape, state.held

    def step() -> None:
        values = activate(scaled())
        held[LAST_RESULT] = values
        store(values if values.shape == shape else np.broadcast_to(values, shape))

    return step
