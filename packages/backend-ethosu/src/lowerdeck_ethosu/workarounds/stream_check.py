"""Runs what Vela compiled on the simulator, and compares it with the region that it stands for.

The outputs must be equal bit for bit. But a maximum or a saturated layer can hide a fault before
it, so the tensors on the way are compared too, by their checksums.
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
"""For all of a region's calls together, beyond the first."""
_SUMMED_TYPES = torch.int8, torch.int16


class _Checksum(NamedTuple):
    """Blind to the order of elements, since Vela writes a tensor in stripes and in any layout."""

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
    """A call of a region, as the interpreter runs it."""

    inputs: Tensors
    tensors: Mapping[Value, torch.Tensor]
    """The outputs, and any other values that were asked for."""
    checksums: Mapping[Value, _Checksum]


class StreamCheck:
    """Calls of a region on seeded data, with the results that the interpreter gives."""

    def __init__(self, region: Region, compilation: Compilation) -> None:
        self.region, self._compilation = region, compilation

    def accepts(self, compiled: driver.Compiled, values: Mapping[str, Value] | None = None) -> bool:
        """Whether the stream gives the region's outputs. One that the simulator refuses does not.

        Given the `values` that Vela's tensors are named for, it must give those too. Vela does not
        promise what a name means, so a failure of this strict check is no proof of a fault.
        """
        try:
            simulator = Simulator(compiled.as_blob(), compiled.fast_scratch_bytes)
            return all(
                self._agrees(simulator, compiled, call, values or {}) for call in self._calls
            )
        except SimulationError:
            return False

    def of_parts(self, parts: Sequence[Region]) -> Iterator["StreamCheck"]:
        """A probe for each part of the region, on the data that reaches it in this one's calls."""
        wanted = {x for part in parts for x in part.inputs}
        wholes = [_interpreted(self.region, c.inputs, wanted) for c in self._calls if parts]
        for part in parts:
            probe = StreamCheck(part, self._compilation)
            probe._calls = [
                _interpreted(part, [call.tensors[x] for x in part.inputs]) for call in wholes
            ]
            yield probe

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

        outputs = simulator.run([_as_given(x).numpy() for x in call.inputs], observe)
        pairs = ((ours, call.checksums[values[name]]) for name, ours in written.items())
        # With another count of elements, the tensor was partly copied, or is not the value.
        if any(ours != theirs for ours, theirs in pairs if ours.elements == theirs.elements):
            return False
        expected = (_bytes_of(call.tensors[y]) for y in self.region.outputs)
        return all(ours.tobytes() == y for ours, y in zip(outputs, expected, strict=True))

    @functools.cached_property
    def _calls(self) -> list[_Call]:
        region, generator = self.region, torch.Generator().manual_seed(0)
        calls = []
        for _ in range(_call_count(region)):
            calls += _first_taken(region, check_inputs.drawn(region, generator))
        return calls or _first_taken(region, check_inputs.from_examples(region, self._compilation))


def _first_taken(region: Region, choices: Iterable[Tensors]) -> list[_Call]:
    """A call on the first inputs that hold no bad index or divisor, if there are any."""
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
            if value.dtype in _SUMMED_TYPES:
                checksums[value] = _Checksum().plus(result.numpy())
        for x in node.inputs:
            unread[x] -= 1
            if not unread[x]:
                known.pop(x, None)
    return _Call(inputs, known, checksums)


def _call_count(region: Region) -> int:
    """In a tensor of few numbers, saturation can hide a fault. Only small regions afford more."""
    fewest = min(node.output.type.max_elements for node in region.nodes)
    wanted = _SAMPLES_OF_EACH_TENSOR // max(fewest, 1)
    by_nodes = _NODE_BUDGET // len(region.nodes)
    by_arithmetic = _ARITHMETIC_BUDGET // max(sum(node.arithmetic for node in region.nodes), 1)
    return max(1, min(wanted, by_nodes, by_arithmetic))


def _as_given(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().contiguous().view(torch.int32) if x.dtype == torch.int64 else x


def _bytes_of(x: torch.Tensor) -> bytes:
    return x.numpy().tobytes()
