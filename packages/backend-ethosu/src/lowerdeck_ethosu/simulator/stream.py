"""Parses a command stream: a driver header that names the NPU, and then the commands."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from lowerdeck_ethosu.npus import NPUS, Npu
from lowerdeck_ethosu.simulator.errors import SimulationError, not_modelled

HAS_PAYLOAD = 0x4000
"""The bit in a command's code that says a second word follows."""
OPERATION_CODES = range(0x02, 0x11)
"""The commands that start a kernel or a DMA. None has a payload."""

_MAGIC = b"COP1"
_CONFIGURATION, _COMMANDS, _NOTHING = 1, 2, 5
_FAMILIES = {0: "u55", 1: "u65", 2: "u85"}


@dataclass(frozen=True)
class Stream:
    npu: Npu
    words: list[int]
    start: int
    """The length of the header, in words."""

    def commands(self, start: int = 0) -> Iterator[tuple[int, int, int]]:
        """Yield each command's position in words, its code, and its 16 or 48 bits of operand."""
        words = enumerate(self.words[start:], start)
        for position, word in words:
            operand = word >> 16
            if word & HAS_PAYLOAD:
                _, payload = next(words, (None, None))
                if payload is None:
                    raise SimulationError("its last command is cut short")
                operand |= payload << 16
            yield position, word & 0xFFFF, operand


def parse(payload: bytes) -> Stream:
    if not payload.startswith(_MAGIC) or len(payload) % 4:
        raise SimulationError(f"it is not whole words that begin with {_MAGIC.decode()}")
    words = np.frombuffer(payload, "<u4").tolist()
    npu, position = None, 1
    while position < len(words):
        word, position = words[position], position + 1
        action = word & 0xFF
        if action == _CONFIGURATION and position < len(words):
            # The configuration register is followed by the version register.
            npu, position = _npu(words[position]), position + 2
        elif action == _COMMANDS and npu:
            length = (word & 0xFF00) << 8 | word >> 16
            if position + length > len(words):
                raise SimulationError(f"it has {len(words) - position} of its {length} words")
            return Stream(npu, words[position : position + length], position)
        elif action != _NOTHING:
            raise not_modelled(f"its header has the driver action {action} at word {position - 1}")
    raise SimulationError("it ends inside its header")


def shortened(payload: bytes, kept: int, dropped: int) -> bytes:
    """Cut the stream after the last operation that starts before `dropped`, and add a stop.

    `kept` is the position of an operation that stays, and `dropped` that of the first to remove.
    """
    parsed = parse(payload)
    between = itertools.takewhile(lambda command: command[0] < dropped, parsed.commands(kept))
    length = 1 + max(at for at, code, _ in between if code in OPERATION_CODES)
    words = [*parsed.words[:length], parsed.words[-1]]
    header_word = _COMMANDS | len(words) >> 16 << 8 | (len(words) & 0xFFFF) << 16
    return payload[: 4 * (parsed.start - 1)] + np.array([header_word, *words], "<u4").tobytes()


def _npu(configuration: int) -> Npu:
    product, macs = configuration >> 28, 1 << (configuration & 0xF)
    if npu := NPUS.get(f"ethos-{_FAMILIES.get(product)}-{macs}"):
        return npu
    raise not_modelled(f"it is for product {product} with {macs} MACs")
