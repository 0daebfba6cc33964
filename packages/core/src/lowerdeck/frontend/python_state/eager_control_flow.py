"""Runs PyTorch's branches and loops as plain Python, in a model that Dynamo does not compile.

Eager `scan` and `while_loop` leave it to Dynamo to give their flat results the structure of the
user's tuples and dicts. Dynamo is slow, and has a limit on how often it compiles a function.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

_Function = Callable[..., Any]


class EagerControlFlow(TorchFunctionMode):
    """A function mode for use under `torch.compiler.set_stance("force_eager")`."""

    def __torch_function__(
        self,
        func: _Function,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        is_higher_order = isinstance(func, torch._ops.HigherOrderOperator)
        in_python = _IN_PYTHON.get(func.__name__) if is_higher_order else None
        # A module that was exported before calls the operators itself, and expects flat results.
        if in_python is None or any(isinstance(x, torch.fx.GraphModule) for x in args):
            return func(*args, **(kwargs or {}))
        # The mode is off while this method runs, and the functions may hold further loops.
        with self:
            return in_python(*args)


def _cond(predicate: Any, if_true: _Function, if_false: _Function, operands: Sequence[Any]) -> Any:
    return (if_true if predicate else if_false)(*operands)


def _while_loop(
    goes_on: _Function, step: _Function, flat: Sequence[Any], invariant: Sequence[Any]
) -> Any:
    # Only the closure knows the structure of the results of a loop that takes no step.
    structure = inspect.getclosurevars(step).nonlocals.get("in_spec")
    carried = pytree.tree_unflatten(flat, structure)[0] if structure else flat
    carried = pytree.tree_map_only(torch.Tensor, torch.clone, tuple(carried))
    while goes_on(*pytree.tree_leaves(carried), *invariant):
        carried = step(*pytree.tree_leaves(carried), *invariant)
    return carried


def _scan(step: _Function, carried: Any, xs: Sequence[Any], invariant: Sequence[Any]) -> Any:
    ys = []
    for rows in zip(*xs, strict=True):
        carried, y = step(*pytree.tree_leaves(carried), *rows, *invariant)
        ys.append(y)
    return carried, _stacked(ys)


def _map(function: _Function, xs: Sequence[Any], invariant: Sequence[Any]) -> Any:
    return _stacked([function(*rows, *invariant) for rows in zip(*xs, strict=True)])


def _stacked(trees: Sequence[Any]) -> Any:
    return pytree.tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *trees)


_IN_PYTHON: Mapping[str, _Function] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
