"""Recovers the assertions that `torch.export` fails on or drops, by exporting again.

Export fails on `torch._assert` of a tensor. It silently drops a `torch._check` that compares a
float from `.item()` with a constant by `<=` or `>=`. The second export replaces both by equivalent
calls that export keeps.
"""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode


def export_with_assertions(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Call `export`, and repeat it only if it lost an assertion, as intercepting calls is slow."""
    try:
        program = export()
    except GuardOnDataDependentSymNode as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        if all(frame.f_code is not torch._assert.__code__ for frame in frames):
            raise
        with _TracedAssertions([]):
            program = export()
    if bounds := _float_bounds(program):
        with _TracedAssertions(bounds):
            program = export()
    return program


def _float_bounds(program: ExportedProgram) -> list[Any]:
    """Return the sympy relations `number <= symbol` and `symbol <= number` that were asserted."""
    fake_mode = detect_fake_mode([node.meta.get("val") for node in program.graph.nodes])
    if not fake_mode or not fake_mode.shape_env:
        return []
    return [
        assertion.expr
        for assertions in fake_mode.shape_env.deferred_runtime_asserts.values()
        for assertion in assertions
        if getattr(assertion.expr, "rel_op", None) in ("<=", ">=")
        and any(side.is_Number for side in assertion.expr.args)
        and any(side.is_Symbol and not side.is_integer for side in assertion.expr.args)
    ]


class _TracedAssertions(TorchFunctionMode):
    """Replaces `torch._assert` by calls that export can trace, and asserts `bounds` again."""

    def __init__(self, bounds: Sequence[Any]) -> None:
        super().__init__()
        self._bounds = bounds

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch._assert and isinstance(args[0], torch.Tensor):
            return torch._assert_async(args[0], str(args[1]))
        if func is torch._assert and isinstance(args[0], torch.SymBool):
            return torch._check(args[0])
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling() and isinstance(result, torch.SymFloat):
            self._assert_bounds(result)
        return result

    def _assert_bounds(self, number: torch.SymFloat) -> None:
        """Assert each bound on `number` as "less, or equal", which export does not drop.

        Every trace of a model gives its symbols the same names, so the bounds are found by name.
        """
        for bound in self._bounds:
            sides = bound.lts, bound.gts
            if str(number) in map(str, sides):
                low, high = (number if side.is_Symbol else float(side) for side in sides)
                torch._check((low < high) | (low == high))
