"""Everything in a `.pte` after its flatbuffer: constants, initial state and delegate payloads."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import xxhash

from lowerdeck.backend import align
from lowerdeck.ir import raw_bytes
from lowerdeck.pte import schema

ALIGNMENT = 64
OVERREAD_BYTES = 16
"""Vectorized kernels may read this far past the end of a tensor."""


@dataclass(eq=False)
class _Blob:
    data: memoryview
    digest: str
    offset: int = 0

    @property
    def padded_size(self) -> int:
        return len(self.data) + OVERREAD_BYTES


class DataSegments:
    """The data of a `.pte`. Equal bytes are stored once, however many tensors use them."""

    def __init__(self) -> None:
        self._blobs: dict[str, _Blob] = {}
        self._by_tensor: dict[int, tuple[torch.Tensor, _Blob]] = {}
        self._constants: dict[_Blob, int] = {}
        self._constants_by_index: dict[int, _Blob] = {}
        self._states: dict[_Blob, int] = {}
        self._payloads: dict[_Blob, int] = {}
        self._weight_bytes_in: dict[_Blob, int] = {}
        self._named: dict[str, _Blob] = {}
        self._layouts: dict[str, Mapping[str, Any]] = {}
        self.has_separate_weights = False
        """Whether constants go to a `.ptd` file, and not to the segments."""

    def constant(self, tensor: torch.Tensor) -> int:
        """Store a constant that kernels read, and return its index. Index 0 is reserved."""
        blob = self._of_tensor(tensor)
        index = self._constants.setdefault(blob, len(self._constants) + 1)
        self._constants_by_index[index] = blob
        return index

    def initial_state(self, tensor: torch.Tensor) -> int:
        """Store the initial value of a state, and return its index. Index 0 is reserved."""
        return self._states.setdefault(self._of_tensor(tensor), len(self._states) + 1)

    def payload(self, data: bytes | bytearray, weight_bytes: int = 0) -> int:
        """Store a delegate's payload, of which `weight_bytes` are weights. Return its segment."""
        blob = self._of_bytes(memoryview(data))
        self._weight_bytes_in[blob] = weight_bytes
        return self._payloads.setdefault(blob, len(self._payloads))

    def digest(self, tensor: torch.Tensor) -> str:
        """Return a hash of a tensor's bytes."""
        return self._of_tensor(tensor).digest

    def named(self, tensor: torch.Tensor, use: str, own_address: bool = False) -> str:
        """Store a constant for a delegate, and return the key under which the delegate finds it.

        Runtimes cache packed weights by key, across all loaded models. The key is therefore a hash
        of the bytes and of `use`, which must cover everything else that decides how they are
        packed.

        A runtime that loads from a buffer recovers the key from the address of the bytes. With
        `own_address`, no other key shares that address, at the cost of one copy for each use.
        """
        blob = self._of_tensor(tensor)
        key = xxhash.xxh3_128_hexdigest(f"{blob.digest} {use} {own_address}".encode())
        self._named.setdefault(key, _Blob(blob.data[:], key) if own_address else blob)
        return key

    def external(self, index: int, layout: Mapping[str, Any]) -> str:
        """Store a kernel's constant with its layout in the `.ptd` file, and return its key."""
        blob = self._constants_by_index[index]
        key = xxhash.xxh3_128_hexdigest(f"{blob.digest} {layout}".encode())
        self._named[key], self._layouts[key] = blob, layout
        return key

    def weights(self) -> Iterator[tuple[str, memoryview, Mapping[str, Any] | None]]:
        """Yield each entry of the `.ptd` file: its key, its bytes, and its layout if it has one."""
        return ((key, blob.data, self._layouts.get(key)) for key, blob in self._named.items())

    @property
    def constant_bytes(self) -> int:
        """The total size of the constants and weights, without padding."""
        stored = sum(len(blob.data) for blob in {*self._constants, *self._named.values()})
        return stored + sum(self._weight_bytes_in.values())

    def lay_out(
        self, notes: Mapping[str, bytes]
    ) -> tuple[dict[str, Any], list[bytes | memoryview]]:
        """Return the program's fields that describe the segments, and the segments' bytes.

        `notes` become named data that stays in the `.pte`, even if the weights go to a `.ptd`.
        """
        chunks: list[bytes | memoryview] = []
        end = 0
        constants, named = self._constants, self._named
        if self.has_separate_weights:
            constants, named, notes = {}, {}, {**notes, schema.SEPARATE_WEIGHTS_KEY: b""}
        named = named | {key: self._of_bytes(memoryview(note)) for key, note in notes.items()}
        # Constants lie together in one segment. One that a delegate uses too, such as a tied
        # embedding, gets a second segment inside that one.
        groups = self._payloads, constants, self._states, named.values()
        for blob in dict.fromkeys(blob for group in groups for blob in group):
            blob.offset, end = end, align(end + blob.padded_size, ALIGNMENT)
            chunks += [blob.data, bytes(end - blob.offset - len(blob.data))]

        def span(blobs: Collection[_Blob]) -> tuple[int, int]:
            start = min((blob.offset for blob in blobs), default=end)
            return start, max((blob.offset + blob.padded_size for blob in blobs), default=end)

        # Segments are listed by offset, so each payload keeps the index that it was given.
        spans = {
            span(constants),
            span(self._states),
            *(span([blob]) for blob in named.values()),
        }
        ordered = [
            *((blob.offset, blob.offset + len(blob.data)) for blob in self._payloads),
            *sorted(spans),
        ]
        index = {each: number for number, each in enumerate(ordered)}

        def subsegments(blobs: Collection[_Blob]) -> dict[str, Any]:
            start, _ = whole = span(blobs)
            return {
                "segment": index[whole],
                "offsets": [0, *(blob.offset - start for blob in blobs)],
            }

        fields = {
            "segments": [{"offset": start, "size": stop - start} for start, stop in ordered],
            "constants": subsegments(constants),
            "initial_states": [subsegments(self._states)] if self._states else [],
            "named_data": [
                {"key": key, "segment": index[span([blob])]} for key, blob in named.items()
            ],
        }
        return fields, chunks

    def _of_tensor(self, tensor: torch.Tensor) -> _Blob:
        if id(tensor) not in self._by_tensor:
            self._by_tensor[id(tensor)] = tensor, self._of_bytes(raw_bytes(tensor))
        return self._by_tensor[id(tensor)][1]

    def _of_bytes(self, data: memoryview) -> _Blob:
        digest = xxhash.xxh3_128_hexdigest(data)
        return self._blobs.setdefault(digest, _Blob(data, digest))
