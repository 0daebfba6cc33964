"""Imports parameters and buffers: as state if the model writes them, and else as constants."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.export import ExportedProgram
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from lowerdeck.errors import LowerdeckError, UnsupportedError
from lowerdeck.frontend.aliasing import Tensor
from lowerdeck.ir import Builder, State, TensorType, Value

MemoryKey = tuple[object, ...]
"""Identifies a tensor by its memory, so that all names of one tensor have the same key."""


def stored_tensor(program: ExportedProgram, name: str) -> torch.Tensor:
    """Return the parameter, buffer or constant that a program stores under `name`."""
    tensor = program.state_dict[name] if name in program.state_dict else program.constants[name]
    assert isinstance(tensor, torch.Tensor)
    return tensor.detach()


def memory_key(tensor: torch.Tensor) -> MemoryKey:
    """Return a key that is equal for two names of one tensor, such as tied weights."""
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has its own strided CPU memory, and therefore a `memory_key`."""
    is_plain = not is_traceable_wrapper_subclass(tensor) and not torch.nn.parameter.is_lazy(tensor)
    return is_plain and tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested


@dataclass
class _Entry:
    data: torch.Tensor
    value: Value
    tensor: Tensor


class StoredTensors:
    """The stored tensors of one program, while it is not yet known which ones are written."""

    def __init__(self, program: ExportedProgram) -> None:
        self._program = program
        self._entries: dict[MemoryKey, _Entry] = {}

    def tensor(self, name: str, fake: torch.Tensor) -> Tensor:
        """Return the `Tensor` for a stored name. Tied names get the same one."""
        data = stored_tensor(self._program, name)
        if is_traceable_wrapper_subclass(data):
            raise UnsupportedError(
                f"`{name}` is of the tensor subclass {type(data).__name__}, which cannot be read "
                "here. After torchao's `quantize_`, compile the module itself, not its export, and "
                "use an `Int8...` or `Intx...` configuration with unpacked weights. Or compile the "
                "float model with `ld.Quantize`."
            )
        if not data.is_cpu or data.layout != torch.strided:
            raise LowerdeckError(
                f"`{name}` is not a dense tensor in CPU memory. Load the weights, and call "
                "`model.cpu()`, before compiling."
            )
        if (key := memory_key(data)) not in self._entries:
            # The value gets no data yet, so nothing is folded before all writes are known.
            value = Value(TensorType.of(data), name=name)
            self._entries[key] = _Entry(data, value, Tensor(value, fake))
        return self._entries[key].tensor

    def written(self) -> dict[MemoryKey, State]:
        """Return a new `State` for each tensor that this program writes."""
        self._refuse_overlapping_state()
        return {
            key: State(entry.value.name, entry.data.clone(memory_format=torch.contiguous_format))
            for key, entry in self._entries.items()
            if entry.tensor.writes
        }

    def settle(self, b: Builder, states: Mapping[MemoryKey, State]) -> dict[Value, Value]:
        """Make each tensor a constant or state, and return the final value of each state."""
        updates = {}
        for key, entry in self._entries.items():
            if key not in states:
                entry.value.data = entry.data
                continue
            b.graph.states[entry.value] = states[key]
            # State that only another method writes must pass through this method unchanged.
            updates[entry.value] = entry.tensor.read(b)
        return updates

    def _refuse_overlapping_state(self) -> None:
        by_storage = defaultdict(list)
        for entry in self._entries.values():
            if entry.value.users or entry.tensor.writes:
                by_storage[entry.data.untyped_storage().data_ptr()].append(entry)
        for sharers in by_storage.values():
            for written in (entry for entry in sharers if entry.tensor.writes):
                for other in sharers:
                    if other is not written and _overlap(written.data, other.data):
                        raise UnsupportedError(
                            f"`{written.value.name}` is written, and shares part of its memory "
                            f"with `{other.value.name}`. Keep one buffer, and take the view in "
                            "`forward`."
                        )


def _overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    def span(tensor: torch.Tensor) -> range:
        last = sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())

    return span(first).start < span(second).stop and span(second).start < span(first).stop
