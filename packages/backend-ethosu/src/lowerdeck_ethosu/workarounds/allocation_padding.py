"""Keeps Vela's placing of tensors in memory short, on long graphs.

Vela places all tensors once by a heuristic. Unless that takes no more than the bytes that are alive
at the graph's peak, it then places them all again, 5,000 to 100,000 times, and no option stops it.
On an unrolled recurrent layer that takes minutes, and saves a few bytes.

Ballast is a large result that is computed from constants after everything else. It becomes the
peak, so the first placement always suffices. Its commands are then cut off the stream's end.
"""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import LoweringTable, align
from lowerdeck.ir import Node, TensorType, Value
from lowerdeck_ethosu.emitter import PROPAGATE_NAN, NpuEmitter
from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.simulator import stream
from lowerdeck_ethosu.simulator.memory import CONSTANTS, FAST_SCRATCH, SCRATCH
from lowerdeck_ethosu.vela import driver
from lowerdeck_ethosu.vela.allocation import ALIGNMENT
from lowerdeck_ethosu.vela_server import VelaError
from lowerdeck_tosa.api import Encoded, Tensor, Type

_PREFIX = "<ballast>"
_FILLING = b"\x5a\xc3\x69\x17"
"""Vela merges equal constants, so the ballast's hold a number that a model's are unlikely to."""
_ELEMENT_BYTES, _BRICK, _TALLEST = 4, 16, 1 << 15


class PaddingEmitter(NpuEmitter):
    """Adds ballast of about these sizes, in the scratch memory and in the cache."""

    def __init__(
        self, npu: Npu, guarded: set[int], isolated: set[Node], scratch_bytes: int, cache_bytes: int
    ) -> None:
        super().__init__(npu, guarded, isolated)
        # A graph's outputs are given as values, so each ballast has one that stands for it.
        self._in_scratch, self._in_cache = (Value(TensorType(torch.int32, ())) for _ in range(2))
        self._numbers = itertools.count()
        # Before the U85, Vela makes a second tensor of the same size on the way.
        self._sizes = {self._in_scratch: scratch_bytes // (1 if npu.family == "u85" else 2)}
        if cache_bytes:
            self._sizes[self._in_cache] = cache_bytes

    def encode(
        self,
        nodes: Iterable[Node],
        inputs: Sequence[tuple[str, Value]],
        outputs: Sequence[tuple[str, Value]],
        lowerings: LoweringTable,
        header: bytes = b"",
    ) -> Encoded:
        # Vela computes the first output last.
        added = [(f"{_PREFIX}output_{number}", value) for number, value in enumerate(self._sizes)]
        return super().encode(nodes, inputs, [*added, *outputs], lowerings, header)

    def output(self, value: Value) -> Tensor:
        if value not in self._sizes:
            return super().output(value)
        whole = self._filled(self._sizes[value])
        if value is self._in_scratch:
            return whole
        # Vela never keeps an output in the cache, so the output is one element of this ballast.
        whole.name = f"{_PREFIX}cached"
        start, size = (self._own((4,), None, struct.pack("<4q", *[each] * 4)) for each in (0, 1))
        return self.add(Tensor((1, 1, 1, 1), Type.INT32, "SLICE", [whole, start, size]))

    def _filled(self, size: int) -> Tensor:
        """The outer maximum of a column and a row, which takes few constants for its size."""
        depth = _row_bytes(size) // _ELEMENT_BYTES
        height = max(size // _row_bytes(size), 2)
        operands = [
            self._own(shape, Type.INT32, _FILLING * math.prod(shape))
            for shape in ((1, height, 1, 1), (1, 1, 1, depth))
        ]
        attributes = {"nan_mode": PROPAGATE_NAN}
        return self.add(Tensor((1, height, 1, depth), Type.INT32, "MAXIMUM", operands, attributes))

    def _own(self, shape: tuple[int, ...], type: Type | None, data: bytes) -> Tensor:
        """A constant that the graph itself does not share."""
        operator, name = "CONST" if type else "CONST_SHAPE", f"{_PREFIX}{next(self._numbers)}"
        return self.add(Tensor(shape, type, operator, data=data, name=name))


def rounded(size: int) -> int:
    """The largest size up to this one that a ballast can have, or else 0."""
    rows = size // _row_bytes(size)
    return rows * _row_bytes(size) if rows > 1 else 0


def _row_bytes(size: int) -> int:
    return align(max(size // _TALLEST, 1), _BRICK * _ELEMENT_BYTES)


def without(
    compiled: driver.Compiled, tosa: Encoded, outputs: int, has_cache: bool
) -> driver.Compiled:
    """The result for the graph itself, which has this many outputs, from that for `tosa`."""
    places = [at for at, name in enumerate(tosa.operator_names) if name.startswith(_PREFIX)]
    own = [each for each in compiled.operations if each.source not in places]
    added = [each for each in compiled.operations if each.source in places]
    cut = min((at for each in added for at in each.commands), default=0)
    last = max((at for each in own for at in each.commands), default=0)
    if last >= cut:
        raise VelaError("Vela did not run the ballast last.")
    begin = min(each.first_step for each in compiled.placements if each.name.startswith(_PREFIX))
    kept = [each for each in compiled.placements if each.first_step < begin]
    constants, scratch, fast_scratch = (
        align(max((each.end for each in kept if each.region == region), default=0), ALIGNMENT)
        for region in (CONSTANTS, SCRATCH, FAST_SCRATCH)
    )
    return replace(
        compiled,
        commands=stream.shortened(compiled.commands, last, cut),
        constants=compiled.constants[:constants],
        scratch_bytes=scratch,
        fast_scratch_bytes=fast_scratch,
        sram_bytes=fast_scratch if has_cache else scratch,
        outputs=compiled.outputs[-outputs:],
        cycles=compiled.cycles - sum(each.cycles for each in added),
        operations=[_renumbered(each, places) for each in own],
        placements=kept,
    )


def _renumbered(operation: driver.Operation, removed: Sequence[int]) -> driver.Operation:
    if operation.source is None or operation.source < removed[0]:
        return operation
    return replace(operation, source=operation.source - len(removed))
