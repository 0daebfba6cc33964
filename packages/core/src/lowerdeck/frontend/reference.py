"""PyTorch's own results for a method, got without touching the user's model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree as pytree

from lowerdeck.frontend.python_state.model_copy import Replica
from lowerdeck.frontend.stored_tensors import placement, stored_tensor
from lowerdeck.ir import State


class Reference(Protocol):
    def run(self, inputs: Sequence[Any]) -> list[Any]:
        """One call on flat inputs. State carries over, and written inputs change in place."""


@dataclass(frozen=True)
class ModuleReference:
    """Runs the model's own Python code, within `Replica.from_the_start`."""

    replica: Replica
    method: str
    input_structure: pytree.TreeSpec

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        results = self.replica.call(
            self.method, *pytree.tree_unflatten(inputs, self.input_structure)
        )
        # A result may be the state itself, which the next call writes.
        return [
            x.clone() if isinstance(x, torch.Tensor) else x for x in pytree.tree_leaves(results)
        ]


class GraphReference:
    """Runs an exported program's operators, where the module is gone."""

    def __init__(
        self, program: ExportedProgram, names: Mapping[str, State], held: dict[State, torch.Tensor]
    ) -> None:
        """`held` gets a tensor for each state that it lacks, so that references can share them."""
        self._program = program
        copies = {}
        for name, state in names.items():
            original = stored_tensor(program, name)
            if state not in held:
                # Strides decide which operators alias, so the copy keeps them.
                held[state] = torch.empty_like(original).copy_(state.initial)
            copies[placement(original)] = held[state]
        self._stored: dict[str, torch.Tensor] = {}
        for spec in program.graph_signature.input_specs:
            if spec.kind != InputKind.USER_INPUT and spec.target:
                tensor = stored_tensor(program, spec.target)
                self._stored[spec.target] = copies.get(placement(tensor), tensor)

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
