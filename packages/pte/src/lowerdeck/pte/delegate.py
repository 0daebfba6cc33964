"""A backend's description of its delegate, and the encoding of regions as its payloads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from lowerdeck.backend import LoweringTable, Region, Step
from lowerdeck.errors import UnsupportedError
from lowerdeck.ir import TensorType, Trait, Value
from lowerdeck.pte.data import DataSegments


@dataclass(frozen=True)
class Payload:
    """An encoded region, and the constants that each call passes after the region's outputs."""

    data: bytes | bytearray
    constants: Sequence[Value] = ()
    weight_bytes: int = 0
    """How many bytes of `data` are weights, for the report."""


@dataclass(frozen=True)
class Delegate:
    """What the `.pte` writer needs to know about a backend of the ExecuTorch runtime."""

    id: str
    """The name under which the backend is registered in the runtime."""
    encode: Callable[[Region, LoweringTable, DataSegments], bytes | bytearray | Payload]
    """Returns a region's payload. A call's arguments are the region's inputs, then its outputs."""
    max_ports: int
    """The largest number of arguments that one call may have."""
    compile_specs: Callable[[Region], Mapping[str, bytes]] = lambda region: {}
    """Returns the compile specs that the file stores with a region's payload."""
    input_type: Callable[[TensorType], TensorType] = lambda type: type
    """Maps an input's type to the type of the view, of the same bytes, that the delegate gets."""
    copies_inputs: bool = False
    """Whether the delegate copies all inputs before it writes, so that state can update in place.
    """
    oldest_release: str = "1.5.1"
    """The oldest release of ExecuTorch that runs the delegate's payloads correctly."""


@dataclass(frozen=True)
class EncodedStep:
    """A step with the payload of its region or body. A kernel, a branch or a loop has none."""

    step: Step
    payload: Payload | None = None


def region_of(step: Step) -> Region | None:
    """Return what one call of the delegate runs for a step: a region, or an operator's body.

    A kernel has none. Nor has a branch or a loop, whose graphs consist of steps of their own.
    """
    if isinstance(step, Region):
        return step
    body = None if Trait.CONTROL_FLOW in step.op.traits else step.body
    return Region(list(body), body.inputs, list(body.outputs)) if body else None


def encode_steps(
    steps: Sequence[Step], delegate: Delegate, lowerings: LoweringTable, data: DataSegments
) -> Iterator[EncodedStep]:
    """Encode each region, and halve any whose constants take it past the limit on arguments."""
    for step in steps:
        if not (region := region_of(step)):
            yield EncodedStep(step)
            continue
        encoded = delegate.encode(region, lowerings, data)
        payload = encoded if isinstance(encoded, Payload) else Payload(encoded)
        arguments = len(region.inputs) + len(region.outputs) + len(payload.constants)
        if arguments <= delegate.max_ports:
            yield EncodedStep(step, payload)
        elif step is region and (middle := len(region.nodes) // 2):
            halves = [Region.around(region.nodes[:middle]), Region.around(region.nodes[middle:])]
            yield from encode_steps(halves, delegate, lowerings, data)
        else:
            origin = region.nodes[0].origin
            raise UnsupportedError(
                f"`{origin.op}` has {arguments} operands and results, and one call of "
                f"{delegate.id} takes at most {delegate.max_ports}.\n  {origin}\n"
                "  Split it into several operators."
            )


def peak_internal_bytes(region: Region) -> int:
    """Estimate a delegate's workspace as the peak size of a region's live internal values."""
    external = set(region.outputs)
    unread = {
        value: len(value.users)
        for node in region.nodes
        for value in node.outputs
        if value not in external
    }
    alive = peak = 0
    for node in region.nodes:
        alive += sum(value.type.max_bytes for value in node.outputs if value in unread)
        peak = max(peak, alive)
        for value in unread.keys() & node.inputs:
            unread[value] -= 1
            alive -= 0 if unread[value] else value.type.max_bytes
    return peak
