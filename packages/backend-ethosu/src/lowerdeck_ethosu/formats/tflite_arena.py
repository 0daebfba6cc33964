"""Gives each tensor of a `.tflite` its offset in TensorFlow Lite Micro's arena.

The runtime cannot plan this itself, since a command stream fixes where its inputs and outputs lie
in its scratch.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lowerdeck.backend import Buffer, align, plan_arena
from lowerdeck.tflite import Model, Operator, Subgraph, Tensor, tensor_lifetimes
from lowerdeck_ethosu.formats.container import CACHE_LINE_BYTES

_FIRST_INPUT = 4
"""An `ethos-u` operator's inputs follow its commands, its weights and its two scratches."""
_IN_PLACE = ("MUL", "ROUND", "MINIMUM", "MAXIMUM", "RESHAPE")
"""Operators whose result may overwrite their first operand. Quantizing floats uses these."""


class NpuCall(NamedTuple):
    """An `ethos-u` operator, each of whose inputs is the result of a `RESHAPE` that copies it."""

    operator: Operator
    scratch: Tensor
    fast_scratch: Tensor
    """The NPU's cache. If the memory mode has none, this is the scratch, as in Vela's own files."""
    offsets: Sequence[int]
    """The position in the scratch of each input, and then of each output."""


def plan_offsets(model: Model, calls: Sequence[NpuCall]) -> None:
    """Remove the needless copies of the NPU's inputs, and set the offset of every tensor."""
    on_npu = {call.operator for call in calls}
    for subgraph in model.subgraphs:
        _remove_copies(subgraph, on_npu)
    buffers = tensor_lifetimes(model)
    caches = [call.fast_scratch for call in calls if call.fast_scratch is not call.scratch]
    for call in calls:
        ports = (*call.operator.inputs[_FIRST_INPUT:], *call.operator.outputs)
        for tensor, offset in zip(filter(None, ports), call.offsets, strict=True):
            buffers[tensor].anchor = buffers[call.scratch], offset
    for subgraph in model.subgraphs:
        _share_buffers(subgraph, buffers)
    planned = dict.fromkeys(buffer for x, buffer in buffers.items() if x not in caches)
    top = align(plan_arena(planned, CACHE_LINE_BYTES), CACHE_LINE_BYTES)
    for tensor, buffer in buffers.items():
        # The driver moves the cache to its fast memory. A place of its own in the arena keeps the
        # results right if the driver was given none.
        tensor.offset = top if tensor in caches else buffer.offset


def _last_readers(subgraph: Subgraph) -> dict[Tensor, Operator | None]:
    """Return the last operator that reads each tensor, or None for an output of the subgraph."""
    readers = {x: each for each in subgraph.operators for x in each.inputs if x}
    return {**readers, **dict.fromkeys(subgraph.outputs)}


def _remove_copies(subgraph: Subgraph, on_npu: set[Operator]) -> None:
    """Give the NPU each input itself, if nothing reads it later and its place is still open."""
    last_readers = _last_readers(subgraph)
    producers = {y: each for each in subgraph.operators for y in each.outputs}
    needless = set()
    for operator in filter(on_npu.__contains__, subgraph.operators):
        inputs = list(operator.inputs)
        for position, tensor in enumerate(inputs[_FIRST_INPUT:], _FIRST_INPUT):
            assert tensor
            copy = producers[tensor]
            source = copy.inputs[0]
            assert source
            is_placed = source.data is not None or producers.get(source) in on_npu
            if last_readers[source] is copy and not is_placed:
                inputs[position] = source
                needless.add(copy)
        operator.inputs = inputs
    subgraph.operators = [each for each in subgraph.operators if each not in needless]


def _share_buffers(subgraph: Subgraph, buffers: dict[Tensor, Buffer]) -> None:
    """Let the results of some operators overwrite an operand that nothing reads later."""
    last_readers = _last_readers(subgraph)
    for operator in subgraph.operators:
        if operator.name not in _IN_PLACE:
            continue
        x, (y,) = operator.inputs[0], operator.outputs
        if x is None or x not in buffers or last_readers[x] is not operator:
            continue
        if x.type.max_bytes == y.type.max_bytes and not (buffers[x].anchor or buffers[y].anchor):
            buffers[x].last = buffers[y].last
            buffers[y] = buffers[x]
