"""Runs a method in PyTorch to get reference results, without changing the user's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from lowerdeck.frontend.python_state.model_copy import ModelCopy
from lowerdeck.frontend.stored_tensors import memory_key, stored_tensor
from lowerdeck.ir import State


class Reference(Protocol):
    """PyTorch's implementation of one method."""

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """Run one call on flat inputs. State carries over, and written inputs change in place."""


@dataclass(frozen=True)
class ModuleReference:
    """Runs the model's own Python code. Use it inside `ModelCopy.in_initial_state`."""

    model_copy: ModelCopy
    method: str
    input_structure: pytree.TreeSpec

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        results = self.model_copy.call(
            self.method, *pytree.tree_unflatten(inputs, self.input_structure)
        )
        # A result may be a state tensor, which the next call would overwrite.
        return [
            x.clone() if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(results)
        ]


class GraphReference:
    """Runs an exported program's graph, for a method whose module is not available."""

    def __init__(
        self, program: ExportedProgram, names: Mapping[str, State], held: dict[State, torch.Tensor]
    ) -> None:
        """Bind the program's stored tensors, with each state replaced by its copy in `held`.

        Missing copies are added to `held`, so that several references can share their state.
        """
        self._program = program
        copies = {}
        for name, state in names.items():
            original = stored_tensor(program, name)
            if state not in held:
                # Strides decide which operators alias, so the copy keeps them.
                held[state] = torch.empty_like(original).copy_(state.initial)
            copies[memory_key(original)] = held[state]
        self._stored: dict[str, torch.Tensor] = {}
        for spec in program.graph_signature.input_specs:
            if spec.kind != InputKind.USER_INPUT and spec.target:
                tensor = stored_tensor(program, spec.target)
                self._stored[spec.target] = copies.get(memory_key(tensor), tensor)

    @torch.no_grad()
    def run(self, inputs: Sequence[Any]) -> list[Any]:
        signature = self._program.graph_signature
        given = iter(inputs)
        operands = {
            spec.target or spec.arg.name: self._stored[spec.target] if spec.target else next(given)
            for spec in signature.input_specs
        }
        results = self._program.graph_module(*operands.values())
        copies = [
            result.clone() if isinstance(result, torch.Tensor) else result for result in results
        ]
        outputs = []
        for spec, result in zip(signature.output_specs, copies, strict=True):
            if spec.kind == OutputKind.USER_OUTPUT:
                outputs.append(result)
            elif spec.target:
                operands[spec.target].copy_(result)
        return outputs
