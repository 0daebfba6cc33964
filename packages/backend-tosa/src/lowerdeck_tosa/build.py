"""The pass that writes a legalized module as a `.tosa` file."""

from collections.abc import Iterator, Sequence
from typing import Literal

import torch

from lowerdeck import UnsupportedError
from lowerdeck.backend import (
    CHECKSUM_BYTES,
    Artifact,
    Compilation,
    FileTensor,
    Memory,
    Signature,
    align,
    seal,
)
from lowerdeck.ir import Method, Port, TensorType, Value
from lowerdeck.passes import Pass
from lowerdeck_tosa import checks, rules, schema
from lowerdeck_tosa.int64 import PairEmitter, is_stored_as_pairs

_FileIo = list[tuple[FileTensor, Value]]


def passes() -> Sequence[Pass[Compilation]]:
    return [
        Pass("serialize", _serialize, lambda done: f"{done.artifact and done.artifact.size} bytes")
    ]


def _serialize(compilation: Compilation) -> None:
    method = compilation.module.methods["forward"]
    graph = method.graph
    check_results, messages = checks.gather_results(graph)
    inputs, outputs = _file_inputs_and_outputs(method, check_results)
    header = bytes(CHECKSUM_BYTES) + checks.to_header(messages) + Signature.of(method).to_bytes()
    pairs = [each.name for each, value in (*inputs, *outputs) if each.type.shape != value.shape]
    encoded = PairEmitter(pairs).encode(
        graph,
        [(each.name, value) for each, value in inputs],
        [(each.name, value) for each, value in outputs],
        compilation.lowerings,
        header.ljust(align(len(header), 8), b"\0"),
    )
    seal(encoded.data, schema.HEADER_OFFSET)
    compilation.artifact = Artifact(
        [memoryview(encoded.data)],
        Memory(encoded.arena_bytes, scratch_bytes=0, constant_bytes=encoded.constant_bytes),
        delegate_calls=1,
        file_io=[each for each, _ in (*inputs, *outputs)],
    )


def _file_inputs_and_outputs(
    method: Method, check_results: Value | None
) -> tuple[_FileIo, _FileIo]:
    graph, names = method.graph, set[str]()

    def entry(
        side: Literal["input", "output"],
        name: str,
        value: Value,
        *notes: str,
        in_pairs: bool = False,
    ) -> tuple[FileTensor, Value]:
        _check_io_type(name, value)
        while name in names:
            name += "_"
        names.add(name)
        if in_pairs:
            stored = TensorType(torch.int32, (value.type.max_elements, 2))
            note = "int64 in the model, as pairs with the low word first"
            return FileTensor(side, name, stored, "; ".join([*notes, note])), value
        dtype = value.dtype if 0 in value.shape else schema.DTYPES[schema.TYPES[value.dtype]]
        stored = TensorType(dtype, value.shape, value.quant)
        return FileTensor(side, name, stored, "; ".join([*notes, *_type_notes(value)])), value

    def ports(
        side: Literal["input", "output"], listed: Sequence[Port], values: Sequence[Value]
    ) -> _FileIo:
        return [
            entry(side, port.name, value, *(["channels-last"] if port.channels_last else []))
            for port, value in zip((port for port in listed if port.type), values, strict=True)
        ]

    inputs = ports("input", method.inputs, graph.inputs)
    outputs = ports("output", method.outputs, graph.outputs)
    int64_states = {x for x in graph.states if is_stored_as_pairs(graph, x)}
    for value, state in graph.states.items():
        start = "the model's values" if state.initial.any() else "zero"
        note = f"state, which starts at {start}"
        inputs.append(entry("input", state.name, value, note, in_pairs=value in int64_states))
    name_of = {value: each.name for each, value in inputs}
    for target, value in graph.updates.items():
        name = name_of[target]
        note = f"the new value of `{name}`"
        outputs.append(
            entry("output", f"{name}.next", value, note, in_pairs=target in int64_states)
        )
    if check_results:
        note = "the call has failed unless all are true; `lowerdeck inspect` lists them"
        outputs.append(entry("output", checks.OUTPUT_NAME, check_results, note))
    # TOSA has no empty tensors, and they carry no data, so they are left out.
    inputs, outputs = ([e for e in side if 0 not in e[1].shape] for side in (inputs, outputs))
    return inputs, outputs


def _type_notes(value: Value) -> Iterator[str]:
    if value.quant:
        yield f"quantized with {value.quant}"
    if value.dtype == torch.int64:
        yield "int64 in the model"
    if value.dtype == torch.uint8:
        yield "the bits of a uint8"


def _check_io_type(name: str, value: Value) -> None:
    """Refuse an input or output that TOSA cannot hold, even if no operator touches it."""
    if 0 not in value.shape and (reasons := rules.io_refusals(value)):
        raise UnsupportedError(
            f"`{name}` cannot be an input or output on tosa, which requires that "
            f"{' '.join(reasons)} Change it in the model, or leave it out."
        )
