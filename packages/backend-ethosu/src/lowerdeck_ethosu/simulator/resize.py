"""The U85's resize operation, which samples as TOSA's RESIZE does."""

import numpy as np

from lowerdeck_ethosu.simulator.arithmetic import Array
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.output import scaling, with_output_stage
from lowerdeck_ethosu.simulator.registers import Registers
from lowerdeck_ethosu.simulator.state import State, Step

_BILINEAR, _NEAREST = 0, 2
_FRACTION_BITS = 16
"""The fraction bits of a resize's result, which the output's shift removes."""


def resize(state: State, mode: int) -> Step:
    if mode not in (_BILINEAR, _NEAREST) or not state.is_u85:
        raise not_modelled(f"it has the resize operation {mode}")
    registers = state.registers
    # The kernel's registers hold the size of the input.
    shape = registers["kernel_height"], registers["kernel_width"], registers["ofm_depth"]
    read, scale = state.input("ifm", shape), scaling(state)
    rows = _samples(registers, "y", "height", mode)
    columns = _samples(registers, "x", "width", mode)

    def sample() -> Array:
        values = read()
        values = np.add.reduce([values[at] * weights[:, None, None] for at, weights in rows])
        values = np.add.reduce([values[:, at] * weights[:, None] for at, weights in columns])
        return scale(values << _FRACTION_BITS)

    return with_output_stage(state, sample)


def _samples(registers: Registers, axis: str, size: str, mode: int) -> list[tuple[Array, Array]]:
    """Return the input positions that each output reads along one axis, and their weights."""
    parts = registers[f"resize_{axis}_parts"]
    step, block_step = (
        registers[f"resize_{axis}_{kind}_whole"] * parts + registers[f"resize_{axis}_{kind}_part"]
        for kind in ("step", "block_step")
    )
    if block_step != step * (registers[f"block_{size}"] - 1):
        raise SimulationError(f"its steps along the {size}, within and between blocks, disagree")
    positions = registers[f"resize_{axis}_offset"] + step * np.arange(registers[f"ofm_{size}"])
    whole, part = np.divmod(positions, parts)
    before, after = (np.clip(at, 0, registers[f"kernel_{size}"] - 1) for at in (whole, whole + 1))
    if mode == _NEAREST:
        return [(np.where(2 * part >= parts, after, before), np.ones_like(part))]
    return [(before, parts - part), (after, part)]
