"""Encodes one region as the payload of an XNNPACK delegate: a header, a graph, and any weights."""

from lowerdeck.backend import LoweringTable, Region, align, flatbuffer
from lowerdeck.pte import DataSegments, Payload
from lowerdeck_xnnpack import schema
from lowerdeck_xnnpack.emitter import emit


def encode(region: Region, lowerings: LoweringTable, data: DataSegments) -> Payload:
    """Return the delegate payload of a region."""
    out = emit(region, lowerings, data)
    graph = flatbuffer.write(schema.GRAPH, out.as_table(), schema.IDENTIFIER)
    start = align(schema.HEADER.size, schema.ALIGNMENT)
    weights = out.inline_weights or b""
    weights_start = align(start + len(graph), schema.ALIGNMENT)
    header = schema.HEADER.pack(
        schema.HEADER_MAGIC, schema.HEADER.size, start, len(graph), weights_start, len(weights)
    )
    head = bytearray(header.ljust(start, b"\0")) + graph
    payload = head.ljust(weights_start, b"\0") + weights
    return Payload(payload, out.constant_inputs, out.inline_weight_bytes)
