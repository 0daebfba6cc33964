"""QEMU's Cortex-M55 board, with the simulator behind a mock of the NPU's driver."""

import contextlib
import struct
import subprocess
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lowerdeck as ld
from lowerdeck_ethosu.api import Machine, SimulationError

EXAMPLE = Path(__file__).parents[1] / "examples" / "cortex-m55"
COMPILER = [
    *("arm-none-eabi-gcc", "-mcpu=cortex-m55", "-mthumb", "-mfloat-abi=hard", "-std=c99", "-O2"),
    # Large constants are written as strings, which are longer than C99 guarantees to support.
    *("-Wall", "-Wextra", "-Werror", "-pedantic", "-Wno-overlength-strings"),
]
MEMORIES = {
    "SRAM": range(0x21000000, 0x21400000),
    "FLASH": range(0x28000000, 0x28800000),
    "DRAM": range(0x60000000, 0x70000000),
}
"""The memories of board.ld that the NPU can reach."""

_QEMU = [
    *("qemu-system-arm", "-machine", "mps3-an547", "-nodefaults", "-display", "none"),
    *("-semihosting-config", "enable=on,target=native", "-icount", "shift=7,align=off,sleep=off"),
]
_TICKS_PER_INSTRUCTION = 2.56
"""With that `shift`, an instruction takes 128 ns. The board's counter runs at 20 MHz."""
_MOST_SECONDS = 600
_PLACES = {"Sram_Only": ("SRAM", "SRAM"), "Shared_Sram": ("FLASH", "SRAM")}
"""The memories of the constants and of the arena, in the modes other than `Dedicated_Sram`."""
_SELF_TEST, _RESET, _RUN = range(3)
_NPU_JOB = 0
_COMMAND_ALIGNMENT, _STREAM_ACTION, _CONFIGURATION_ACTION = 16, 2, 1


class Result(NamedTuple):
    """The firmware's answer to one request."""

    status: int
    instructions: int
    """The instructions of the latest `model_run`, without those of the driver."""
    output: bytes


def _places(program: ld.Program) -> tuple[str, str]:
    mode = str(program.report.settings.get("memory_mode", "Shared_Sram"))
    return _PLACES.get(mode, ("FLASH", "DRAM"))


def build(program: ld.Program, folder: Path, more: Sequence[str | Path] = ()) -> Path:
    """Link a program's folder with the example's C, and return the firmware. It has no heap.

    `more` are further sources and flags. The model must take one tensor, named `input`.
    """
    program.save(folder / "model")
    constants, arena = _places(program)
    script = (EXAMPLE / "board.ld").read_text()
    script = script.replace('"CONSTANTS", FLASH', f'"CONSTANTS", {constants}')
    (folder / "board.ld").write_text(script.replace('"ARENA", SRAM', f'"ARENA", {arena}'))
    sources = [
        *(EXAMPLE / name for name in ("startup.c", "application.c", "cache.c")),
        *sorted(Path(__file__).parent.glob("cortex-m55/*.c")),
        *sorted((folder / "model").glob("*.c")),
    ]
    linking = "-nostartfiles", "-T", folder / "board.ld", "-Wl,--wrap=model_run,--gc-sections"
    firmware = folder / "firmware.elf"
    command = [*COMPILER, "-I", folder / "model", *linking, *sources, *more, "-lm", "-o", firmware]
    subprocess.run(list(map(str, command)), check=True)
    return firmware


def section_sizes(firmware: Path) -> dict[str, tuple[int, int]]:
    """Return the address and the size of each section of a firmware."""
    command = ["arm-none-eabi-size", "-A", str(firmware)]
    rows = map(str.split, subprocess.check_output(command, text=True).splitlines())
    return {row[0]: (int(row[2]), int(row[1])) for row in rows if row and row[0].startswith(".")}


class Board:
    """A running firmware. `npu_jobs` counts its calls of the driver."""

    def __init__(self, qemu: "subprocess.Popen[bytes]", program: ld.Program) -> None:
        assert qemu.stdin
        assert qemu.stdout
        assert qemu.stderr
        self._input, self._output, self._errors = qemu.stdin, qemu.stdout, qemu.stderr
        self._npu, self._places = program.report.target, _places(program)
        self.npu_jobs = 0

    def self_test(self) -> Result:
        return self._request(_SELF_TEST)

    def reset(self) -> Result:
        return self._request(_RESET)

    def run(self, input: bytes) -> Result:
        return self._request(_RUN, input)

    def _request(self, kind: int, data: bytes = b"") -> Result:
        self._send(kind, data)
        while self._word() == _NPU_JOB:
            self._run_job()
        status, ticks = struct.unpack("<iI", self._read(8))
        return Result(status, round(ticks / _TICKS_PER_INSTRUCTION), self._read(self._word()))

    def _run_job(self) -> None:
        constants, arena = self._places
        address, commands = self._memory(constants)
        regions = [np.frombuffer(self._memory(x)[1], np.uint8) for x in (constants, arena, "SRAM")]
        assert (address + _header_bytes(commands)) % _COMMAND_ALIGNMENT == 0
        machine, status = Machine(bytes(commands), regions), 0
        assert machine.npu.name == self._npu
        try:
            machine.run()
        except SimulationError:
            status = -1
        self.npu_jobs += 1
        self._send(status, b"".join(each.tobytes() for each in regions[1:]))

    def _memory(self, place: str) -> tuple[int, bytearray]:
        """Receive a block of memory, which must lie where the memory mode has the NPU look."""
        address, size = self._word(), self._word()
        assert not size or (address in MEMORIES[place] and address + size <= MEMORIES[place].stop)
        return address, bytearray(self._read(size))

    def _send(self, word: int, data: bytes) -> None:
        self._input.write(struct.pack("<i", word) + data)
        self._input.flush()

    def _word(self) -> int:
        return int.from_bytes(self._read(4), "little")

    def _read(self, size: int) -> bytes:
        data = self._output.read(size)
        assert len(data) == size, f"The firmware has ended: {self._errors.read().decode()}"
        return data


@contextlib.contextmanager
def running(firmware: Path, program: ld.Program) -> Iterator[Board]:
    """Start the firmware of a program under QEMU, and end it afterwards."""
    pipe = subprocess.PIPE
    command = [*_QEMU, "-kernel", str(firmware)]
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe) as qemu:
        watchdog = threading.Timer(_MOST_SECONDS, qemu.kill)
        watchdog.start()
        try:
            yield Board(qemu, program)
        finally:
            watchdog.cancel()
            qemu.kill()


def _header_bytes(commands: bytearray) -> int:
    """Return the size of the driver's header, after which the NPU's own commands begin."""
    position = 4
    while commands[position] != _STREAM_ACTION:
        position += 12 if commands[position] == _CONFIGURATION_ACTION else 4
    return position + 4
