"""One model of a suite, exported once for all the flows that take it."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

Inputs = tuple[Any, ...]


def cloned(inputs: Inputs) -> Inputs:
    copies: Inputs = pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), inputs)
    return copies


@dataclass
class Case:
    name: str
    model: torch.nn.Module
    calls: list[Inputs]
    """The inputs of each call that is compared. The first are the examples."""
    dynamic_shapes: Any = None

    @functools.cached_property
    def exported(self) -> ExportedProgram | Exception:
        try:
            examples = cloned(self.calls[0])
            return torch.export.export(self.model, examples, dynamic_shapes=self.dynamic_shapes)
        except Exception as error:
            return error

    @torch.no_grad()
    def in_pytorch(self, calls: list[Inputs]) -> list[Any]:
        """Run the calls on the eager model, from its initial state, and return all results flat."""
        model = copy.deepcopy(self.model)
        return pytree.tree_leaves([cloned((model(*cloned(inputs)),)) for inputs in calls])
