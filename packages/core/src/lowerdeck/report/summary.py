"""The report of one compile, as text and as JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from lowerdeck.backend import Choices, Compilation, Estimate, FileTensor, Memory
from lowerdeck.backend.constant_methods import ConstantMethods
from lowerdeck.ir import Module, Port
from lowerdeck.quantize import Summary
from lowerdeck.report.costs import estimate_to_dict, format_estimate
from lowerdeck.report.fallbacks import (
    Fallback,
    describe_fallbacks,
    format_fallbacks,
    nodes_off_target,
    own_arithmetic,
    summarize_bookkeeping,
)
from lowerdeck.report.forms import choices_to_dict, format_choices
from lowerdeck.report.ports import (
    format_bytes,
    format_port,
    indented_table,
    methods_to_dict,
    port_to_dict,
)

_VERSION = 1


@dataclass(frozen=True)
class Report:
    """The facts of one compile: where operators run and why, memory, inputs and outputs."""

    target: str
    fallbacks: Sequence[Fallback]
    """The model's operators that the target does not run."""
    operators: int
    """The number of the model's operators that remain after simplification."""
    arithmetic: int
    """The multiply-accumulates and elementwise steps of one call, at the largest shapes.

    Both branches of a `cond` count, and one step of a `while_loop`.
    """
    fallback_arithmetic: int
    """The part of `arithmetic` that runs off the target."""
    delegate_calls: int
    kernel_calls: Mapping[str, int]
    inputs: Sequence[Port]
    outputs: Sequence[Port]
    methods: Mapping[str, tuple[Sequence[Port], Sequence[Port]]]
    """The inputs and outputs of each method. The fields `inputs` and `outputs` are those of
    `forward`, or of the first method if none has that name.
    """
    state: Sequence[Port]
    """The state tensors, each in the type in which the file stores it."""
    assumptions: Sequence[str]
    """The conditions that the inputs must meet, beyond their types, or else a call fails."""
    memory: Memory
    file_bytes: int
    file_io: Sequence[FileTensor]
    """The file's own inputs and outputs, for a format in which they can differ from the model's."""
    pass_seconds: Mapping[str, float]
    quantization: Summary | None
    estimate: Estimate | None
    settings: Mapping[str, str | int | None]
    minimum_runtime: str | None
    """The name and oldest release of the runtime that runs the file, if it needs a runtime."""
    setup_code: Sequence[str]
    """The lines of code that an application needs for this very file, such as a list of kernels."""
    constant_methods: ConstantMethods
    """The results of each constant method."""
    choices: Choices
    """The form that each layer got, where the target has several."""

    def to_dict(self) -> dict[str, Any]:
        """Return the report as a dict that JSON can hold."""
        return {
            "version": _VERSION,
            "target": self.target,
            "operators": self.operators,
            "arithmetic": self.arithmetic,
            "fallback_arithmetic": self.fallback_arithmetic,
            "fallbacks": [entry.to_dict() for entry in self.fallbacks],
            "delegate_calls": self.delegate_calls,
            "kernel_calls": dict(self.kernel_calls),
            "inputs": list(map(port_to_dict, self.inputs)),
            "outputs": list(map(port_to_dict, self.outputs)),
            "methods": methods_to_dict(self.methods),
            "constant_methods": {name: list(each) for name, each in self.constant_methods.items()},
            "state": list(map(port_to_dict, self.state)),
            "assumptions": list(self.assumptions),
            "memory": asdict(self.memory),
            "file_bytes": self.file_bytes,
            "quantization": self.quantization and asdict(self.quantization),
            "file_ends": [tensor.to_dict() for tensor in self.file_io],
            "estimate": self.estimate and estimate_to_dict(self.estimate),
            "settings": dict(self.settings),
            "minimum_runtime": self.minimum_runtime,
            "setup_code": list(self.setup_code),
            "choices": choices_to_dict(self.choices),
        }

    def __str__(self) -> str:
        rows = [
            (side, f"{name}.{port.name}" if len(self.methods) > 1 else port.name, format_port(port))
            for name, sides in self.methods.items()
            for side, ports in zip(("input", "output"), sides, strict=True)
            for port in ports
        ]
        rows += [
            ("constant", name, ", ".join(map(repr, results)))
            for name, results in self.constant_methods.items()
        ]
        if self.state:
            size = sum(port.type.max_bytes for port in self.state if port.type)
            rows.append(("state", f"{len(self.state)} tensors", format_bytes(size)))
        memory = self.memory
        lines = [
            f"Compiled for {self.target}: {format_bytes(self.file_bytes)}; "
            f"delegate calls: {self.delegate_calls}, kernel calls: "
            f"{sum(self.kernel_calls.values())}",
            *self._placement(),
            "Inputs and outputs:",
            *indented_table(rows),
            *_format_conversions(self.file_io),
            f"Memory: arena {format_bytes(memory.arena_bytes)}, scratch about "
            f"{format_bytes(memory.scratch_bytes)}, constants "
            f"{format_bytes(memory.constant_bytes)}",
        ]
        if self.minimum_runtime:
            lines.append(f"Runtime: {self.minimum_runtime} or later")
        if self.settings:
            pairs = (f"{name}={value}" for name, value in self.settings.items())
            lines.append(f"Settings: {', '.join(pairs)}")
        if self.setup_code:
            lines += ["The application needs:", *(f"  {line}" for line in self.setup_code)]
        lines += format_choices(self.choices)
        lines += format_estimate(self.estimate) if self.estimate else []
        lines += [str(self.quantization)] if self.quantization else []
        if self.assumptions:
            lines.append("A call fails unless:")
            lines += [f"  {condition}" for condition in self.assumptions]
        return "\n".join(lines)

    def _placement(self) -> list[str]:
        """Return the lines on what is off the target: real work first, and then bookkeeping."""
        if not self.fallbacks:
            return [f"All {self.operators} operators are on {self.target}."]
        share = self.fallback_arithmetic / max(self.arithmetic, 1)
        percentage = "under 1%" if share < 0.01 else f"{share:.0%}"
        verb = "is" if len(self.fallbacks) == 1 else "are"
        return [
            f"{len(self.fallbacks)} of {self.operators} operators {verb} not on {self.target} "
            f"({percentage} of the arithmetic):",
            *format_fallbacks([entry for entry in self.fallbacks if not entry.is_bookkeeping]),
            *summarize_bookkeeping(self.fallbacks),
        ]


def _format_conversions(file_io: Sequence[FileTensor]) -> list[str]:
    """Return a table of the file's inputs and outputs, or nothing if they are the model's."""
    if not any(tensor.conversion for tensor in file_io):
        return []
    rows = [(each.side, each.name, each.type.with_ranges(), each.conversion) for each in file_io]
    return ["The file's own inputs and outputs differ, and `run` converts:", *indented_table(rows)]


def _stored_state(module: Module) -> list[Port]:
    """Return each state tensor in the type that the file stores, which may be quantized."""
    types = {state: x.type for graph in module.graphs for x, state in graph.states.items()}
    return [Port(state.name, types[state]) for state in module.states]


def build_report(
    compilation: Compilation, pass_seconds: Mapping[str, float], quantization: Summary | None = None
) -> Report:
    """Return the report of a finished compilation."""
    artifact, methods = compilation.artifact, compilation.module.methods
    assert artifact
    arithmetic = own_arithmetic(compilation)
    main, refused = methods[compilation.module.main_name], nodes_off_target(compilation)
    fallbacks = describe_fallbacks(compilation, refused)
    on_target = {node.origin.identity for node in arithmetic} - {
        node.origin.identity for node in refused
    }
    return Report(
        target=compilation.target.name,
        fallbacks=fallbacks,
        operators=len(on_target) + len(fallbacks),
        arithmetic=sum(arithmetic.values()),
        fallback_arithmetic=sum(arithmetic[node] for node in refused),
        delegate_calls=artifact.delegate_calls,
        kernel_calls=artifact.kernel_calls,
        inputs=main.inputs,
        outputs=main.outputs,
        methods={name: (each.inputs, each.outputs) for name, each in methods.items()},
        state=_stored_state(compilation.module),
        assumptions=[text for each in methods.values() for text in each.assumptions],
        memory=artifact.memory,
        file_bytes=artifact.size,
        file_io=artifact.file_io,
        pass_seconds=pass_seconds,
        quantization=quantization,
        estimate=artifact.estimate,
        settings=artifact.settings,
        minimum_runtime=artifact.minimum_runtime,
        setup_code=artifact.setup_code,
        constant_methods=compilation.constant_methods,
        choices=Choices(made=compilation.choices.made, basis=compilation.choices.basis),
    )
