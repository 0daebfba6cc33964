"""Cuts short Vela's memory allocation on long graphs, by adding a large dummy result.

Vela first places all tensors by a heuristic. If that takes more than the bytes that are live at the
graph's peak, it places them all again, 5,000 to 100,000 times, and no option stops it. On an
unrolled recurrent layer this takes minutes and saves a few bytes.

The padding is a large tensor that is computed from constants after everything else. It becomes the
peak, so the first allocation always suffices. Its commands are then cut off the stream's end.
"""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from lowerdeck.backend import LoweringTable, align
from lowerdeck.ir import Node, TensorType, Value
from lowerdeck_ethosu.emitter import NpuEmitter
from lowerdeck_ethosu.npus import Npu
from lowerdeck_ethosu.rules import BRICK
from lowerdeck_ethosu.simulator import stream
from lowerdeck_ethosu.simulator.memory import CONSTANTS, FAST_SCRATCH, SCRATCH
from lowerdeck_ethosu.vela import driver
from lowerdeck_ethosu.vela.allocation import ALIGNMENT
from lowerdeck_ethosu.vela.errors import VelaError
from lowerdeck_tosa.api import Encoded, Tensor, Type

_PREFIX = "<padding>"
_FILL_BYTES = b"\x5a\xc3\x69\x17"
"""The number in the padding's constants: an unusual one, since Vela merges equal constants."""
_ELEMENT_BYTES, _TALLEST = 4, 1 << 15


class PaddingEmitter(NpuEmitter):
    """An emitter that adds padding of about these sizes to the scratch memory and the cache."""

    def __init__(
        self,
        npu: Npu,
        separated_rescales: set[int],
        isolated: set[Node],
        scratch_bytes: int,
        cache_bytes: int,
    ) -> None:
        super().__init__(npu, separated_rescales, isolated)
        # `encode` takes outputs as IR values, so each padding tensor gets a placeholder value.
        self._in_scratch, self._in_cache = (Value(TensorType(torch.int32, ())) for _ in range(2))
        self._numbers = itertools.count()
        # On U55 and U65, Vela makes an intermediate tensor of the same size.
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
        # Vela computes the first output last, so the padding goes first.
        added = [(f"{_PREFIX}output_{number}", value) for number, value in enumerate(self._sizes)]
        return super().encode(nodes, inputs, [*added, *outputs], lowerings, header)

    def output(self, value: Value) -> Tensor:
        if value not in self._sizes:
            return super().output(value)
        whole = self._padding_tensor(self._sizes[value])
        if value is self._in_scratch:
            return whole
        # Vela never keeps an output in the cache, so the output is one element of this padding.
        whole.name = f"{_PREFIX}cached"
        start, size = (
            self._unshared_constant((4,), None, struct.pack("<4q", *[each] * 4)) for each in (0, 1)
        )
        return self.add(Tensor((1, 1, 1, 1), Type.INT32, "SLICE", [whole, start, size]))

    def _padding_tensor(self, size: int) -> Tensor:
        """Add a tensor of about `size` bytes, as the maximum of a column and a row, which needs few
        constants.
        """
        depth = _row_bytes(size) // _ELEMENT_BYTES
        height = max(size // _row_bytes(size), 2)
        operands = [
            self._unshared_constant(shape, Type.INT32, _FILL_BYTES * math.prod(shape))
            for shape in ((1, height, 1, 1), (1, 1, 1, depth))
        ]
        return self.add(Tensor((1, height, 1, depth), Type.INT32, "MAXIMUM", operands))

    def _unshared_constant(self, shape: tuple[int, ...], type: Type | None, data: bytes) -> Tensor:
        """Add a constant that is not merged with any of the model's."""
        operator, name = "CONST" if type else "CONST_SHAPE", f"{_PREFIX}{next(self._numbers)}"
        return self.add(Tensor(shape, type, operator, data=data, name=name))


def round_down(size: int) -> int:
    """Return the largest possible padding size up to `size`, or 0 if there is none."""
    rows = size // _row_bytes(size)
    return rows * _row_bytes(size) if rows > 1 else 0


def _row_bytes(size: int) -> int:
    return align(max(size // _TALLEST, 1), BRICK * _ELEMENT_BYTES)


def strip(
    compiled: driver.Compiled, tosa: Encoded, outputs: int, has_cache: bool
) -> driver.Compiled:
    """Remove the padding from Vela's result for the padded graph `tosa`.

    `outputs` is the number of outputs that the graph has without the padding.
    """
    padding_indices = [
        at for at, name in enumerate(tosa.operator_names) if name.startswith(_PREFIX)
    ]
    own = [each for each in compiled.operations if each.source not in padding_indices]
    added = [each for each in compiled.operations if each.source in padding_indices]
    cut = min((at for each in added for at in each.commands), default=0)
    last = max((at for each in own for at in each.commands), default=0)
    if last >= cut:
        raise VelaError("Vela did not schedule the padding tensor last.")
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
        operations=[_with_source_shifted(each, padding_indices) for each in own],
        placements=kept,
    )


def _with_source_shifted(operation: driver.Operation, removed: Sequence[int]) -> driver.Operation:
    if operation.source is None or operation.source < removed[0]:
        return operation
    return replace(operation, source=operation.source - len(removed))
