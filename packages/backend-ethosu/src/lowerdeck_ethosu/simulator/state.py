"""The NPU's state, and how an operation finds its inputs in it.

An operation is decoded once, from the registers, into a step: a function that can run many times.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np

from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.simulator.arithmetic import Array, Scale
from lowerdeck_ethosu.simulator.errors import SimulationError
from lowerdeck_ethosu.simulator.memory import FeatureMap, Memory, Shape, zero_point
from lowerdeck_ethosu.simulator.registers import Registers
from lowerdeck_ethosu.simulator.tables import TableMemory

Step = Callable[[], None]
Reader = Callable[[], Array]

ACCUMULATORS, LAST_RESULT = "the accumulators", "the last result"


@dataclass
class State:
    npu: Npu
    registers: Registers
    """The registers at the command that is being decoded. A step must not read them when it runs.
    """
    memory: Memory
    tables: TableMemory
    held: dict[str, Array] = field(default_factory=dict)
    """Values that earlier operations left inside the NPU, by a name that error messages can use."""
    weights: dict[Hashable, Array] = field(default_factory=dict)
    """Decoded weights, by their bytes and layout."""

    @property
    def is_u85(self) -> bool:
        return self.npu.family == "u85"

    @property
    def output_shape(self) -> Shape:
        registers = self.registers
        return registers["ofm_height"], registers["ofm_width"], registers["ofm_depth"]

    def input(self, name: str, shape: Shape) -> Reader:
        """Return a reader of the input `ifm` or `ifm2`, with its zero point subtracted."""
        storage = self.registers.get(f"{name}_storage", "memory")
        if storage is None:
            raise SimulationError(f"it reads `{name}`, which is stored nowhere")
        if storage == "chain":
            read = self.kept(self.chain_buffer(name), shape)
        else:
            read = FeatureMap(self.memory, self.registers, name, shape).read
        zero = zero_point(self.registers, name)
        return (lambda: read() - zero) if zero else read

    def chain_buffer(self, name: str) -> str:
        """Name a chaining buffer, in which a U85 passes a result on without using memory."""
        return f"chaining buffer {self.registers[f'{name}_region']}"

    def kept(self, what: str, shape: Shape) -> Reader:
        """Return a function that reads a value from `held`, and checks that it has this shape."""

        def read() -> Array:
            values = self.held.get(what, np.empty(0))
            if values.shape != shape:
                raise SimulationError(f"it reads {what} as {shape}, and no such values are there")
            return values

        return read

    def scale(self, name: str, has_multiplier: bool = True) -> Scale:
        registers = self.registers
        return Scale(
            registers[f"{name}_multiplier"] if has_multiplier else 1,
            registers[f"{name}_shift"],
            registers[f"{name}_rounding"],
            registers.get(f"{name}_double_rounding_shift", 0),
        )
