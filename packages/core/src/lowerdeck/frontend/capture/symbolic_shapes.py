"""Keeps export from fixing or refusing a size only to work out the shape of an operator's result.

The exported graph holds each operator whole. To find its result's shape, however, export runs the
operator's decomposition, which may loop over a size or test it.
"""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

_aten = torch.ops.aten
_RECURRENT = (_aten.lstm.input, _aten.gru.input, _aten.rnn_tanh.input, _aten.rnn_relu.input)


def export_with_symbolic_shapes(export: Callable[[], ExportedProgram]) -> ExportedProgram:
    """Call `export`, and repeat it if an operator's shape rule tested a size from data."""
    with _recurrent_layers_of_any_length():
        try:
            return export()
        except GuardOnDataDependentSymNode as error:
            if not _is_in_operator(traceback.walk_tb(error.__traceback__)):
                raise
        with mock.patch.object(SymNode, "guard_bool", _assuming_no_empty_operands()):
            return export()


@contextlib.contextmanager
def _recurrent_layers_of_any_length() -> Iterator[None]:
    """Give recurrent layers a shape rule that does not unroll their steps."""
    with contextlib.ExitStack() as stack:
        for op in _RECURRENT:
            rules = {
                key: functools.partial(_recurrent_results, unrolled)
                for key, unrolled in op.py_kernels.items()
            }
            stack.callback(op._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(op.py_kernels, rules))
            op._dispatch_cache.clear()
        yield


def _recurrent_results(
    unrolled: Callable[..., Any],
    x: torch.Tensor,
    initial: torch.Tensor | Sequence[torch.Tensor],
    *options: Any,
) -> Any:
    """Return tensors with the shapes and strides of a recurrent layer's results."""
    *_, is_bidirectional, is_batch_first = options
    steps, batch = (x.shape[1], x.shape[0]) if is_batch_first else x.shape[:2]
    if isinstance(steps, int):
        return unrolled(x, initial, *options)
    states = [initial] if isinstance(initial, torch.Tensor) else initial
    history = x.new_empty(steps, batch, states[0].shape[2] * (1 + is_bidirectional))
    finals = (x.new_empty(state.shape) for state in states)
    return history.transpose(0, 1) if is_batch_first else history, *finals


def _is_in_operator(frames: Iterable[tuple[FrameType, int]]) -> bool:
    """Return whether a stack is inside an operator that export records as one node."""
    return any(frame.f_code is proxy_tensor.proxy_call.__code__ for frame, _ in frames)


def _assuming_no_empty_operands() -> Callable[..., bool]:
    """Return a `SymNode.guard_bool` that tells operators that a size from data is not zero.

    Batch norm and attention, for example, take a shortcut for an empty operand, and give their
    result the same shape either way. The model's own tests of a size still fail the export.
    """
    guard_bool = SymNode.guard_bool

    def answer(node: SymNode, *location: Any) -> bool:
        condition, shape_env = node.expr, node.shape_env
        assert shape_env
        tests_for_zero = getattr(condition, "rel_op", None) in ("==", "!=") and condition.rhs == 0
        is_from_data = any(map(shape_env.is_unbacked_symint, condition.free_symbols))
        if tests_for_zero and is_from_data and _is_in_operator(traceback.walk_stack(None)):
            return bool(condition.rel_op == "!=")
        return bool(guard_bool(node, *location))

    return answer
