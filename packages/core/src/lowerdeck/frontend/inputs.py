"""Checks a call's inputs against what a program was compiled for."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.symbolic.sizes import TRACED_MINIMUM
from lowerdeck.ir import Port, TensorType, dims
from lowerdeck.ir.interpreter import bind_symbols


def flatten_inputs(
    exported: ExportedProgram,
    ports: Sequence[Port],
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> list[Any]:
    """Flatten a call's arguments to one input for each port, and check them."""
    positional, keywords = exported.call_spec.in_spec.children()
    try:
        inputs = [*positional.flatten_up_to(args), *keywords.flatten_up_to(dict(kwargs))]
    except ValueError as error:
        names = ", ".join(port.name for port in ports)
        raise LowerdeckError(
            f"The program takes its inputs ({names}) as the examples were given: "
            f"{positional.num_children} positional arguments and the keywords {keywords.context}. "
            f"It got {len(args)} positional arguments and the keywords {list(kwargs)}."
        ) from error
    check_inputs(ports, inputs)
    return inputs


def check_inputs(ports: Sequence[Port], inputs: Sequence[Any]) -> None:
    """Raise unless each input has its port's type and shape, or its fixed value."""
    if len(inputs) != len(ports):
        names = ", ".join(port.name for port in ports)
        raise LowerdeckError(
            f"The program takes {len(ports)} inputs ({names}), but got {len(inputs)}."
        )
    tensors = []
    for port, given in zip(ports, inputs, strict=True):
        if port.type is None:
            if isinstance(given, torch.Tensor) or given != port.literal:
                raise LowerdeckError(
                    f"The input `{port.name}` was fixed to {port.literal!r} at export, but got "
                    f"{given!r}. To vary it, make it a tensor and compile again."
                )
        elif (
            not isinstance(given, torch.Tensor)
            or given.device.type != "cpu"
            or given.layout != torch.strided
        ):
            raise LowerdeckError(
                f"The input `{port.name}` must be a dense tensor on the CPU, but got a "
                f"{type(given).__name__}."
            )
        else:
            tensors.append((port.name, port.type, given))
    bindings = bind_symbols((type for _, type, _ in tensors), (tensor for _, _, tensor in tensors))
    for name, expected, tensor in tensors:
        if problem := _explain_mismatch(expected, tensor, bindings):
            raise LowerdeckError(
                f"The input `{name}` must be {expected.with_ranges()}, but got "
                f"{TensorType.of(tensor)}. {problem}"
            )


def _explain_mismatch(
    expected: TensorType, tensor: torch.Tensor, bindings: dims.Bindings
) -> str | None:
    """Return advice for a tensor that does not have the expected type, or None if it does."""
    if tensor.dtype != expected.dtype:
        return f"Convert it with `.to({expected.dtype})`."
    if tensor.dim() != expected.rank:
        return "Reshape it."
    for axis, (size, actual) in enumerate(zip(expected.shape, tensor.shape, strict=True)):
        low, high = dims.bounds(size)
        if actual < low <= TRACED_MINIMUM and not isinstance(size, int):
            return (
                f"Axis {axis} may be {actual} only if `dynamic_shapes` allows it and the model "
                "behaves there as it does at larger sizes, because torch.export traces only sizes "
                "of 2 or more. Compile for that size separately."
            )
        if not low <= actual <= high:
            return (
                f"For that size on axis {axis}, compile again, with `dynamic_shapes` that allow it."
            )
        if actual != (required := dims.evaluate(size, bindings)):
            return f"Given the other sizes, axis {axis} must be {required}."
    return None
