"""Loads one method of a `.pte`, and interprets its instructions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lowerdeck.errors import LowerdeckError
from lowerdeck.ir import dtype_name, ops
from lowerdeck.pte import reader, schema
from lowerdeck.pte.stepper.kernels import find_kernel
from lowerdeck.pte.stepper.tensors import StoredTensor, place


@dataclass(frozen=True)
class DelegateData:
    """The data that a `.pte` holds for one delegate."""

    payload: memoryview
    compile_specs: Mapping[str, bytes]
    named_data: Mapping[str, memoryview]
    """All named data of the file, which the payload may refer to by key."""


DelegateCall = Callable[[Sequence[torch.Tensor]], None]
"""Runs a delegate. It takes the inputs, then the outputs to fill, as views of planned memory."""


@dataclass(frozen=True)
class _References:
    """A list of other values, by their indices. The index -1 means None."""

    indices: Sequence[int]


class Stepper:
    """Runs the main method of a `.pte` in Python, one instruction at a time.

    Tensors lie in arenas at the file's own offsets, so a fault in the memory plan shows.
    `delegates` maps each delegate's id to a function that loads it. State starts from its initial
    value, and carries over between runs.
    """

    def __init__(
        self, path: Path, delegates: Mapping[str, Callable[[DelegateData], DelegateCall]]
    ) -> None:
        with reader.reading(path):
            file = reader.LoadedFile(path)
            method = reader.main_method(file.program)
            self.method: str = method["name"]
            arenas = [
                torch.zeros(max(size, 0), dtype=torch.uint8) for size in method["arena_sizes"]
            ]
            self._values = [_load(each["value"], file, arenas) for each in method["values"]]
            self._inputs, self._outputs = method["inputs"], method["outputs"]
            self._borrows = [
                kind == "tensor" and not fields["allocation"]
                for kind, fields in (method["values"][index]["value"] for index in self._inputs)
            ]
            self._chains = [
                [each["call"] for each in chain["instructions"]] for chain in method["chains"]
            ]
            self._kernel_names = reader.kernel_names(method)
            self._delegate_ids = [each["id"] for each in method["delegates"]]
            delegate_data = [_delegate_data(each, file) for each in method["delegates"]]
        kernels = {name: find_kernel(name) for name in self._kernel_names}
        self._kernels = {name: kernel for name, kernel in kernels.items() if kernel}
        known = {*self._kernels, *delegates}
        if missing := sorted({*self._kernel_names, *self._delegate_ids} - known):
            raise LowerdeckError(
                f"Cannot run {path} here: it calls {', '.join(missing)}. Run it on a runtime that "
                "has those."
            )
        self._delegates = [
            delegates[id](data) for id, data in zip(self._delegate_ids, delegate_data, strict=True)
        ]

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Run on flat inputs and return flat outputs. Inputs that the method writes are updated."""
        if len(inputs) != len(self._inputs):
            raise LowerdeckError(f"The file takes {len(self._inputs)} inputs, not {len(inputs)}.")
        for position, x in enumerate(inputs):
            self._set_input(position, x)
        for chain in self._chains:
            self._run_chain(chain)
        for position in self.borrowed_inputs:
            inputs[position].detach().copy_(self._values[self._inputs[position]].view())
        outputs = map(self._value, self._outputs)
        return [y.view().clone() if isinstance(y, StoredTensor) else y for y in outputs]

    @property
    def borrowed_inputs(self) -> list[int]:
        """The positions of the inputs that stay in the caller's memory, and so can be written."""
        return [position for position, borrows in enumerate(self._borrows) if borrows]

    def _set_input(self, position: int, x: Any) -> None:
        """Copy a tensor input. Any other input was fixed at export, and is ignored."""
        tensor = self._values[self._inputs[position]]
        if not isinstance(tensor, StoredTensor):
            return
        if not isinstance(x, torch.Tensor) or x.dtype != tensor.dtype:
            raise LowerdeckError(
                f"Input {position} must be a tensor of {dtype_name(tensor.dtype)}."
            )
        try:
            tensor.store(x.detach())
        except LowerdeckError as error:
            raise LowerdeckError(f"Cannot take input {position}: {error}.") from None

    def _value(self, index: int) -> Any:
        value = None if index == -1 else self._values[index]
        return list(map(self._value, value.indices)) if isinstance(value, _References) else value

    def _run_chain(self, instructions: Sequence[tuple[str, dict[str, Any]]]) -> None:
        position = 0
        while position < len(instructions):
            kind, fields = instructions[position]
            try:
                destination = self._step(kind, fields)
            except ops.CheckFailedError:
                raise
            except Exception as error:
                # PyTorch's operators and a damaged file raise errors of many types.
                names = self._kernel_names if kind == "kernel" else self._delegate_ids
                callee = dict(enumerate(names)).get(fields.get("index", -1), kind)
                reason = str(error).strip().removesuffix(".")
                raise LowerdeckError(
                    f"Instruction {position} ({callee}) failed: {reason}."
                ) from error
            position = position + 1 if destination is None else destination

    def _step(self, kind: str, fields: dict[str, Any]) -> int | None:
        """Execute one instruction, and return the destination if it jumps."""
        match kind:
            case "kernel":
                name = self._kernel_names[fields["index"]]
                arguments = list(map(self._value, fields["args"]))
                if name == schema.FAILING_KERNEL and arguments[1].startswith(schema.FAILURE_PREFIX):
                    raise ops.CheckFailedError(arguments[1].removeprefix(schema.FAILURE_PREFIX))
                if (result := self._kernels[name](arguments)) is not None:
                    self._values[fields["args"][-1]] = result
            case "delegate":
                self._delegates[fields["index"]]([self._value(x).view() for x in fields["args"]])
            case "move":
                self._values[fields["destination"]] = self._values[fields["source"]]
            case "jump":
                condition = self._value(fields["unless"])
                if not (
                    condition.view().all() if isinstance(condition, StoredTensor) else condition
                ):
                    return int(fields["destination"])
        return None


def _load(
    value: tuple[str, dict[str, Any]], file: reader.LoadedFile, arenas: Sequence[torch.Tensor]
) -> Any:
    kind, fields = value
    match kind:
        case "tensor":
            return place(fields, file, arenas)
        case "int_list" | "tensor_list" | "optional_tensor_list":
            return _References(fields["items"])
        case "float_list" | "bool_list":
            return fields["items"]
        # A writer may omit a field that holds its default, which then reads as the integer 0.
        case "bool":
            return bool(fields["value"])
        case "float":
            return float(fields["value"])
    return fields.get("value")


def _delegate_data(delegate: dict[str, Any], file: reader.LoadedFile) -> DelegateData:
    specs = {each["key"]: bytes(each["value"] or b"") for each in delegate["compile_specs"]}
    return DelegateData(file.payload(delegate["payload"]), specs, file.named_data)
