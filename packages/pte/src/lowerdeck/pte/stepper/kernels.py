"""The runtime's kernels, implemented by PyTorch's operators of the same names.

A kernel takes a call's arguments, the last of which is the slot for its return value. It returns
the new value of that slot, or None if its results are tensors, which it has stored itself.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from lowerdeck.errors import LowerdeckError
from lowerdeck.pte.stepper.tensors import StoredTensor

Kernel = Callable[[Sequence[Any]], Any]


def _viewed(argument: Any) -> Any:
    if isinstance(argument, list):
        return list(map(_viewed, argument))
    return argument.view() if isinstance(argument, StoredTensor) else argument


def _tensors(argument: Any) -> Iterator[StoredTensor]:
    if isinstance(argument, list):
        for item in argument:
            yield from _tensors(item)
    elif isinstance(argument, StoredTensor):
        yield argument


def _store(outputs: Sequence[StoredTensor], results: Sequence[torch.Tensor], read: Any) -> None:
    """Store the results, and refuse an overlap, since a real kernel writes while it reads."""
    others = list(_tensors(read))
    for output, result in zip(outputs, results, strict=True):
        output.resize(result.shape)
        if any(output.overlaps(other) for other in others):
            raise LowerdeckError("its result overlaps another of its tensors in memory")
        output.store(result)
        others.append(output)


def _fresh(output: Any) -> Any:
    """Return an empty tensor, or a list of tensors, for PyTorch to write a result into."""
    if isinstance(output, list):
        return [torch.empty_like(each.view()) for each in output]
    return torch.empty(0, dtype=output.dtype)


def _out_variant(overload: OpOverload) -> Kernel:
    parameters = overload._schema.arguments

    def kernel(arguments: Sequence[Any]) -> None:
        given = list(zip(parameters, arguments[: len(parameters)], strict=True))
        inputs = {each.name: value for each, value in given if not each.is_out}
        outputs = {each.name: value for each, value in given if each.is_out}
        results = {name: _fresh(output) for name, output in outputs.items()}
        positional = [_viewed(value) for each, value in given if not each.kwarg_only]
        keywords = {e.name: _viewed(value) for e, value in given if e.kwarg_only and not e.is_out}
        overload(*positional, **keywords, **results)
        flat = [
            x for each in results.values() for x in (each if isinstance(each, list) else [each])
        ]
        _store(list(_tensors(list(outputs.values()))), flat, list(inputs.values()))

    return kernel


def _in_place(overload: OpOverload) -> Kernel:
    def kernel(arguments: Sequence[Any]) -> None:
        target, *others = arguments[:-1]
        overload(target.writable(), *map(_viewed, others))

    return kernel


def _aten(name: str) -> Kernel | None:
    packet, _, variant = name.partition(".")
    overload = getattr(getattr(torch.ops.aten, packet, None), variant or "default", None)
    if not isinstance(overload, OpOverload):
        return None
    if any(parameter.is_out for parameter in overload._schema.arguments):
        return _out_variant(overload)
    return _in_place(overload) if packet.endswith("_") else None


def _with_one_output(function: Callable[..., torch.Tensor]) -> Kernel:
    def kernel(arguments: Sequence[Any]) -> None:
        *inputs, output, _ = arguments
        _store([output], [function(*map(_viewed, inputs))], inputs)

    return kernel


def _quantize(x: torch.Tensor, scale: Any, zero: Any, low: int, high: int, *_: Any) -> torch.Tensor:
    """Quantize as the runtime does: multiply by the float32 reciprocal, and round half to even."""
    steps = torch.round(x.float() * torch.as_tensor(scale).float().reciprocal())
    return torch.clamp(steps.double().nan_to_num(0) + zero, low, high)


def _dequantize(x: torch.Tensor, scale: Any, zero: Any, *_: Any) -> torch.Tensor:
    return (x.long() - zero).float() * torch.as_tensor(scale).float()  # type: ignore[no-any-return]


def _per_channel(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def along_axis(
        x: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None, axis: int, *rest: Any
    ) -> torch.Tensor:
        shape = [-1 if each == axis % x.dim() else 1 for each in range(x.dim())]
        return function(x, scales.view(shape), 0 if zeros is None else zeros.view(shape), *rest)

    return along_axis


def _of_numbers(function: Callable[..., Any]) -> Kernel:
    return lambda arguments: function(*map(_viewed, arguments[:-1]))


def _view(arguments: Sequence[Any]) -> None:
    """Give the last argument a shape, and the memory of the first argument."""
    base, shape, view = arguments
    view.memory, view.is_constant = base.memory, base.is_constant
    view.resize(torch.empty(base.shape, device="meta").view(shape).shape)


def _resize(arguments: Sequence[Any]) -> None:
    """Give the last argument a shape, and leave its memory as it is, as `empty` does."""
    arguments[-1].resize(arguments[0])


def _copy_index(arguments: Sequence[Any]) -> None:
    """Store a tensor as one row of another, which then ends with that row."""
    whole, row, index = arguments
    whole.resize([index + 1, *row.shape])
    if whole.overlaps(row):
        raise LowerdeckError("its result overlaps another of its tensors in memory")
    whole.writable()[index].copy_(row.view())


_ON_SCALARS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg")
    },
    **{name: getattr(operator, name) for name in ("eq", "gt", "lt", "ge", "le")},
    "sym_min": min,
    "sym_max": max,
    "sym_float": float,
    "ceil": math.ceil,
    "round": round,
    "trunc": math.trunc,
}
_ON_TENSORS: dict[str, Callable[..., torch.Tensor]] = {
    "quantized_decomposed::quantize_per_tensor": _quantize,
    "quantized_decomposed::dequantize_per_tensor": _dequantize,
    "quantized_decomposed::quantize_per_channel": _per_channel(_quantize),
    "quantized_decomposed::dequantize_per_channel": _per_channel(_dequantize),
    "cortex_m::quantize_per_tensor": _quantize,
    "cortex_m::dequantize_per_tensor": _dequantize,
    # Storing a result gives it the output's own type and order.
    "dim_order_ops::_to_dim_order_copy": lambda x, *_: x,
    "dim_order_ops::_clone_dim_order": lambda x, *_: x,
    "dim_order_ops::_empty_dim_order": lambda shape, *_: torch.zeros(shape),
}
_OWN: dict[str, Kernel] = {
    **{f"executorch_prim::{name}.Scalar": _of_numbers(each) for name, each in _ON_SCALARS.items()},
    **{f"{name}.out": _with_one_output(each) for name, each in _ON_TENSORS.items()},
    "executorch_prim::et_view.default": _view,
    "executorch_prim::et_copy_index.tensor": _copy_index,
    "aten::empty.out": _resize,
    "aten::sym_size.int": _of_numbers(torch.Tensor.size),
    "aten::sym_numel": _of_numbers(torch.numel),
    "aten::_local_scalar_dense": _of_numbers(torch.Tensor.item),
}


def find_kernel(name: str) -> Kernel | None:
    """Return the implementation of a kernel, or None if there is none."""
    namespace, _, rest = name.partition("::")
    return _OWN.get(name) or (_aten(rest) if namespace == "aten" else None)
