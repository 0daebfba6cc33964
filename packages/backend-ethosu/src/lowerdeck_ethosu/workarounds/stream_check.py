"""Checks a command stream by running it on the simulator and its region on the interpreter.

The outputs must be equal bit for bit. A maximum or a saturated layer can hide an earlier fault, so
intermediate tensors are compared too, by checksum.
"""

import contextlib
import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from lowerdeck.backend import Compilation, Region
from lowerdeck.ir import Value, run_node
from lowerdeck_ethosu.simulator import SimulationError, Simulator
from lowerdeck_ethosu.simulator.arithmetic import Array
from lowerdeck_ethosu.vela import driver
from lowerdeck_ethosu.workarounds import check_inputs
from lowerdeck_ethosu.workarounds.check_inputs import Tensors

_SAMPLES_OF_EACH_TENSOR = 16
_NODE_BUDGET, _ARITHMETIC_BUDGET = 500, 1 << 20
"""The most nodes and arithmetic steps that a check runs in all, unless one call alone has more."""
_CHECKSUM_TYPES = torch.int8, torch.int16


class _Checksum(NamedTuple):
    """A checksum independent of element order, since Vela writes in stripes and in any layout."""

    elements: int = 0
    total: int = 0
    squares: int = 0

    def plus(self, values: Array) -> "_Checksum":
        flat = values.astype(np.int64, copy=False).ravel("K")
        return _Checksum(
            self.elements + flat.size, self.total + int(flat.sum()), self.squares + int(flat @ flat)
        )


@dataclass(frozen=True)
class _Call:
    """One call of a region, with the interpreter's results."""

    inputs: Tensors
    tensors: Mapping[Value, torch.Tensor]
    """The outputs, and any other values that were asked for."""
    checksums: Mapping[Value, _Checksum]


class StreamCheck:
    """Seeded calls of a region, with the interpreter's results to compare streams against."""

    def __init__(self, region: Region, compilation: Compilation) -> None:
        self.region, self._compilation = region, compilation

    def accepts(self, compiled: driver.Compiled, values: Mapping[str, Value] | None = None) -> bool:
        """Return whether a stream runs on the simulator and gives the region's outputs.

        Passing `values`, the IR values by Vela's tensor names, makes the check strict: intermediate
        tensors must match too. Vela does not guarantee what a name refers to, so failing the strict
        check does not prove a fault.
        """
        try:
            simulator = Simulator(compiled.as_blob(), compiled.fast_scratch_bytes)
            return all(
                self._agrees(simulator, compiled, call, values or {}) for call in self._calls
            )
        except SimulationError:
            return False

    def for_parts(self, parts: Sequence[Region]) -> Iterator["StreamCheck"]:
        """Yield a check for each part of the region, on the data that reaches that part here."""
        wanted = {x for part in parts for x in part.inputs}
        whole_calls = [_interpreted(self.region, c.inputs, wanted) for c in self._calls if parts]
        for part in parts:
            check = StreamCheck(part, self._compilation)
            check._calls = [
                _interpreted(part, [call.tensors[x] for x in part.inputs]) for call in whole_calls
            ]
            yield check

    def _agrees(
        self,
        simulator: Simulator,
        compiled: driver.Compiled,
        call: _Call,
        values: Mapping[str, Value],
    ) -> bool:
        names = {
            position: each.result
            for each in compiled.operations
            if values.get(each.result) in call.checksums
            for position in each.commands
        }
        written: dict[str, _Checksum] = defaultdict(_Checksum)

        def observe(position: int, result: Array) -> None:
            if name := names.get(position):
                written[name] = written[name].plus(result)

        outputs = simulator.run([_as_delegate_input(x).numpy() for x in call.inputs], observe)
        pairs = ((got, call.checksums[values[name]]) for name, got in written.items())
        # A tensor with another number of elements was copied in part, or is not this value.
        if any(got != wanted for got, wanted in pairs if got.elements == wanted.elements):
            return False
        expected = (call.tensors[y].numpy().tobytes() for y in self.region.outputs)
        return all(got.tobytes() == y for got, y in zip(outputs, expected, strict=True))

    @functools.cached_property
    def _calls(self) -> list[_Call]:
        region, generator = self.region, torch.Generator().manual_seed(0)
        calls = []
        for _ in range(_call_count(region)):
            calls += _first_valid_call(region, check_inputs.random_inputs(region, generator))
        return calls or _first_valid_call(
            region, check_inputs.from_examples(region, self._compilation)
        )


def _first_valid_call(region: Region, choices: Iterable[Tensors]) -> list[_Call]:
    """Return one call, on the first inputs without a bad index or divisor, or else no call."""
    for inputs in choices:
        with contextlib.suppress(IndexError, RuntimeError):
            return [_interpreted(region, inputs)]
    return []


def _interpreted(region: Region, inputs: Tensors, wanted: Collection[Value] = ()) -> _Call:
    known = dict(zip(region.inputs, inputs, strict=True))
    unread = Counter(x for node in region.nodes for x in node.inputs)
    unread.update([*region.outputs, *wanted])
    checksums = {}
    for node in region.nodes:
        operands = [known[x] if x.data is None else x.data for x in node.inputs]
        for value, result in zip(node.outputs, run_node(node, operands), strict=True):
            known[value] = result
            if value.dtype in _CHECKSUM_TYPES:
                checksums[value] = _Checksum().plus(result.numpy())
        for x in node.inputs:
            unread[x] -= 1
            if not unread[x]:
                known.pop(x, None)
    return _Call(inputs, known, checksums)


def _call_count(region: Region) -> int:
    """Return how many calls to check.

    Saturation can hide a fault in a tensor of few elements, so small regions get several calls.
    """
    fewest = min(node.output.type.max_elements for node in region.nodes)
    wanted = _SAMPLES_OF_EACH_TENSOR // max(fewest, 1)
    by_nodes = _NODE_BUDGET // len(region.nodes)
    by_arithmetic = _ARITHMETIC_BUDGET // max(sum(node.arithmetic for node in region.nodes), 1)
    return max(1, min(wanted, by_nodes, by_arithmetic))


def _as_delegate_input(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().contiguous().view(torch.int32) if x.dtype == torch.int64 else x
