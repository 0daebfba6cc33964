"""The contents of a `.tflite`: tensors, operators and subgraphs, which refer to each other."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lowerdeck.ir import TensorType

_SUBGRAPH_OPTIONS = (
    "subgraph", "then_subgraph", "else_subgraph", "condition_subgraph", "body_subgraph",
)  # fmt: skip


@dataclass(eq=False)
class Tensor:
    """One tensor of a subgraph."""

    type: TensorType
    name: str = ""
    data: bytes | memoryview | None = None
    """A constant's stored bytes, which the file aligns to 16 bytes. None for any other tensor."""
    offset: int | None = None
    """The tensor's position in TensorFlow Lite Micro's arena, or None to let the runtime choose."""
    is_handle: bool = False
    """Whether the tensor names a variable, and so has no elements of its own."""
    block_scales: "Tensor | None" = None
    """The float16 scales of weights that have one for each block."""


@dataclass(eq=False)
class Operator:
    """One call of a builtin operator, such as `CONV_2D`, or of a custom one."""

    name: str
    inputs: Sequence[Tensor | None]
    """The operands, in which None stands for an optional one that is left out."""
    outputs: Sequence[Tensor]
    options: Mapping[str, Any] = field(default_factory=dict)
    custom_options: bytes | None = None
    """The encoded options of a custom operator. None marks a builtin operator."""

    @property
    def called_subgraphs(self) -> list[int]:
        """The positions of the subgraphs that the operator calls, in the order of the calls."""
        return [self.options[name] for name in _SUBGRAPH_OPTIONS if name in self.options]


@dataclass(eq=False)
class Subgraph:
    """A method, a branch or a loop's body: operators in running order."""

    name: str = ""
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)

    def tensors(self) -> list[Tensor]:
        """Return each tensor that the subgraph refers to once, in the order of the file."""
        used = (x for each in self.operators for x in (*each.inputs, *each.outputs) if x)
        found = dict.fromkeys((*self.inputs, *used, *self.outputs))
        return [*found, *(x.block_scales for x in found if x.block_scales)]


@dataclass(eq=False)
class Model:
    """The contents of a whole `.tflite`. A runtime that knows no signatures runs `subgraphs[0]`."""

    subgraphs: list[Subgraph] = field(default_factory=list)
    signatures: dict[str, int] = field(default_factory=dict)
    """The position of each method's subgraph, by the method's name."""
    metadata: dict[str, bytes] = field(default_factory=dict)

    def operators(self) -> Iterator[Operator]:
        """Yield the operators of all subgraphs."""
        return (each for subgraph in self.subgraphs for each in subgraph.operators)

    def builtin_calls(self) -> dict[str, int]:
        """Return how often each builtin operator occurs, in alphabetical order."""
        names = (each.name for each in self.operators() if each.custom_options is None)
        return dict(Counter(sorted(names)))

    def custom_calls(self) -> dict[str, int]:
        """Return how often each custom operator occurs, in alphabetical order."""
        names = (each.name for each in self.operators() if each.custom_options is not None)
        return dict(Counter(sorted(names)))

    def variables(self) -> list[str]:
        """Return the name of each variable once."""
        handles = (each for each in self.operators() if each.name == "VAR_HANDLE")
        return list(dict.fromkeys(each.options["shared_name"] for each in handles))
