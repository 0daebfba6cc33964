"""Decodes a command stream once, and runs it as the NPU would."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from lowerdeck_ethosu.blob import Blob
from lowerdeck_ethosu.simulator import stream
from lowerdeck_ethosu.simulator.arithmetic import Array
from lowerdeck_ethosu.simulator.dma import dma
from lowerdeck_ethosu.simulator.elementwise import elementwise
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled
from lowerdeck_ethosu.simulator.memory import Memory
from lowerdeck_ethosu.simulator.registers import Registers
from lowerdeck_ethosu.simulator.resize import resize
from lowerdeck_ethosu.simulator.state import LAST_RESULT, State, Step
from lowerdeck_ethosu.simulator.tables import TableMemory
from lowerdeck_ethosu.simulator.windows import convolution, depthwise, pool

_OPERATIONS: dict[int, Callable[[State, int], Step]] = {
    0x02: convolution,
    0x03: depthwise,
    0x05: pool,
    0x06: elementwise,
    0x07: resize,
    0x10: dma,
}
_STOP, _BRANCH = 0x00, stream.HAS_PAYLOAD | 0x100
_WITHOUT_EFFECT = {0x01, 0x11, 0x12, 0x13}
"""The commands that change no result: interrupt, the two waits, and the performance counters."""
_GARBAGE_BYTE = 0xA5
"""The byte that fills scratch memory before a call. The runtime neither clears nor keeps it."""

Observer = Callable[[int, Array], None]
"""A callback that gets the position, in words, and the result of each command that computes one."""


@dataclass(frozen=True)
class _Instruction:
    position: int
    run: Callable[[], int | None]
    """Executes the instruction, and returns the position to continue at if it branches."""


class Machine:
    """An NPU that has loaded one command stream. The stream's header says which NPU it is for.

    `regions` are the memories that the stream addresses, as arrays of bytes in the order of the
    driver's base addresses: the constants, the scratch, and the fast scratch.
    """

    def __init__(self, commands: bytes, regions: Sequence[Array]) -> None:
        try:
            parsed = stream.parse(commands)
            decoded = list(parsed.commands())
        except SimulationError as error:
            raise SimulationError(f"Cannot load the Ethos-U command stream: {error}.") from None
        self.npu = npu = parsed.npu
        self._end = len(parsed.words)
        memory = Memory(dict(enumerate(regions)))
        self._state = State(npu, Registers(npu.family), memory, TableMemory(npu))
        self._instructions = self._decode(decoded)

    def run(self, observe: Observer | None = None) -> None:
        """Run the stream, which reads and writes the regions in place."""
        self._state.held.clear()
        instructions, held, index = self._instructions, self._state.held, 0
        while index < len(instructions):
            earlier = held.get(LAST_RESULT)
            try:
                target = instructions[index].run()
            except SimulationError as error:
                raise self._stopped(instructions[index].position, error) from None
            if observe and held.get(LAST_RESULT) is not earlier:
                observe(instructions[index].position, held[LAST_RESULT])
            if target is None:
                index += 1
            else:
                index = bisect.bisect_left(instructions, target, key=lambda each: each.position)

    def _decode(self, commands: Sequence[tuple[int, int, int]]) -> list[_Instruction]:
        state, instructions = self._state, []
        targets = {_target(operand) for _, code, operand in commands if code == _BRANCH}
        if not commands or commands[-1][1] != _STOP:
            raise self._stopped(self._end, SimulationError("it does not end with a stop"))
        if invalid := targets - {position for position, _, _ in commands}:
            raise self._stopped(min(invalid), SimulationError("it branches to where no command is"))
        for position, code, operand in commands:
            if position in targets:
                # At a branch target, registers depend on the path taken and must be set again.
                state.registers.clear()
            try:
                if code in _OPERATIONS:
                    instructions.append(_Instruction(position, _OPERATIONS[code](state, operand)))
                elif code == _STOP:
                    instructions.append(_Instruction(position, lambda: self._end))
                elif code == _BRANCH and state.is_u85:
                    instructions.append(_Instruction(position, _branch(state, operand)))
                elif code not in _WITHOUT_EFFECT:
                    state.registers.set(code, operand)
            except SimulationError as error:
                raise self._stopped(position, error) from None
        return instructions

    def _stopped(self, position: int, error: SimulationError) -> SimulationError:
        return SimulationError(
            f"The simulator stopped at word {position} of the command stream for {self.npu.name}: "
            f"{error}."
        )


class Simulator:
    """One loaded delegate: a `Machine` with its own memory, and the copies in and out."""

    def __init__(self, blob: Blob, fast_scratch_bytes: int = 0) -> None:
        self._blob = blob
        self._scratch = np.empty(blob.scratch_bytes, np.uint8)
        self._fast_scratch = np.empty(fast_scratch_bytes, np.uint8)
        constants = np.frombuffer(blob.constants, np.uint8)
        self._machine = Machine(blob.commands, [constants, self._scratch, self._fast_scratch])
        self.npu = self._machine.npu

    def run(self, inputs: Sequence[Array], observe: Observer | None = None) -> list[Array]:
        """Run the stream on inputs in row-major order, and return each output's bytes."""
        self._scratch.fill(_GARBAGE_BYTE)
        self._fast_scratch.fill(_GARBAGE_BYTE)
        if len(inputs) != len(self._blob.inputs):
            raise SimulationError(
                f"The Ethos-U delegate takes {len(self._blob.inputs)} inputs, not {len(inputs)}."
            )
        for index, (slot, values) in enumerate(zip(self._blob.inputs, inputs, strict=True)):
            if (values.itemsize, values.nbytes) != (slot.element_bytes, slot.size):
                raise SimulationError(
                    f"Input {index} of the Ethos-U delegate takes {slot.size} bytes in elements of "
                    f"{slot.element_bytes}, and got {values.nbytes} in ones of {values.itemsize}."
                )
            self._scratch[slot.offset :][: slot.size] = values.ravel().view(np.uint8)
        self._machine.run(observe)
        return [self._scratch[slot.offset :][: slot.size].copy() for slot in self._blob.outputs]


def _target(branch_operand: int) -> int:
    """Return a branch's target in words. The payload holds it in bytes."""
    return (branch_operand >> 16) // 4


def _branch(state: State, operand: int) -> Callable[[], int | None]:
    """Decode a branch: unconditional, or taken if the last operation's one result is not zero."""
    is_conditional, target = operand & 0xFFFF, _target(operand)
    if is_conditional > 1:
        raise not_modelled(f"it branches on the condition {is_conditional}")
    condition = state.kept(LAST_RESULT, (1, 1, 1))
    return lambda: target if not is_conditional or condition().any() else None
