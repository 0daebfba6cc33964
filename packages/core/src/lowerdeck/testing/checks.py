"""`check`, which tests a model on a target in one call: both the numbers and the delegation."""

import copy
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from lowerdeck.compiler import compile
from lowerdeck.ir import TensorType
from lowerdeck.program import Program
from lowerdeck.quantize import Quantize
from lowerdeck.verification import TOLERANCE, relative_error

# The relative error allowed for a few operators in a row. Rounding once costs about 1% at 8 bits,
# and about 10% at 4 bits.
SCHEME_TOLERANCES = {
    "int8": 0.04,
    "uint8": 0.04,
    "int16x8": 0.015,
    "dynamic-int8": 0.02,
    "dynamic-int4": 0.15,
    "fp16": 1e-3,
}
_ELEMENTS_TO_SHOW = 5


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


def as_module(model: Callable[..., Any]) -> torch.nn.Module:
    """Return a module in eval mode, given a module or a plain function."""
    return (model if isinstance(model, torch.nn.Module) else _Function(model)).eval()


def assert_close(actual: Any, expected: Any, tolerance: float = TOLERANCE) -> None:
    """Assert that two results have the same structure, shapes and types, and the same values.

    Floats may differ by the relative L2 error `tolerance`. Other values must be equal.
    """
    actual_leaves, expected_leaves = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual_leaves) == len(expected_leaves), "the results differ in number"
    for position, (ours, theirs) in enumerate(zip(actual_leaves, expected_leaves, strict=True)):
        is_float = isinstance(theirs, torch.Tensor) and theirs.is_floating_point()
        error = relative_error(ours, theirs)
        assert error <= (tolerance if is_float else 0), (
            f"result {position} is off by {error:.2e}: {_difference(ours, theirs)}"
        )


def _difference(actual: Any, expected: Any) -> str:
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return f"it is {actual!r}, and should be {expected!r}"
    if TensorType.of(actual) != TensorType.of(expected):
        return f"it is {TensorType.of(actual)}, and should be {TensorType.of(expected)}"
    ours, theirs = actual.flatten(), expected.flatten()
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    gaps = (ours.double() - theirs.double()).abs().masked_fill(is_same, 0)
    worst = gaps.topk(min(len(gaps), _ELEMENTS_TO_SHOW)).indices
    return (
        f"at the flat indices {worst.tolist()}\nit has {ours[worst].tolist()}\n"
        f"and should have {theirs[worst].tolist()}"
    )


def check(
    model: Callable[..., Any],
    *inputs: Any,
    target: str,
    fallbacks: Collection[str] | None = (),
    then: Sequence[Sequence[Any]] = (),
    tolerance: float | None = None,
    quantize: Quantize | str | None = None,
    **options: Any,
) -> Program:
    """Compile a module or function, run the emitted file, and compare it with eager PyTorch.

    `fallbacks` names exactly the operators that stay off the target: by default none, and None
    allows any. `then` holds the inputs of further calls, for other shapes or for state. Inputs
    that the model writes are compared too. `options` go to `compile`.

    `quantize` may be the name of a scheme, which is then calibrated on the same calls. At least one
    operator must be quantized, and the default tolerance is that of the scheme.
    """
    module = as_module(model)
    if isinstance(module, _Function) and options.get("dynamic_shapes"):
        options["dynamic_shapes"] = (tuple(options["dynamic_shapes"]),)
    if isinstance(quantize, str):
        quantize = Quantize(quantize, [inputs, *then])
    if tolerance is None:
        tolerance = SCHEME_TOLERANCES[quantize.scheme] if quantize else TOLERANCE
    program = compile(module, inputs, target=target, quantize=quantize, **options)
    if summary := program.report.quantization:
        assert set(summary.operators) - {"float"}, f"nothing is quantized:\n{program.report}"
    if fallbacks is not None:
        nodes_off_target = {entry.op for entry in program.report.fallbacks}
        assert nodes_off_target == set(fallbacks), (
            f"expected {sorted(fallbacks)} off the target:\n{program.report}"
        )
    reference = copy.deepcopy(module)
    for call in (inputs, *then):
        ours, theirs = (
            pytree.tree_map_only(torch.Tensor, torch.clone, tuple(call)) for _ in range(2)
        )
        with torch.no_grad():
            assert_close((program.run(*ours), ours), (reference(*theirs), theirs), tolerance)
    return program
