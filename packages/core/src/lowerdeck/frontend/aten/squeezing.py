"""Checks export's assumption that `squeeze` keeps an axis whose size depends on data.

PyTorch drops that axis when exactly one element is selected, but a compiled tensor has one rank.
"""

from typing import Any

import torch
from torch import fx

from lowerdeck.frontend.symbolic.messages import located
from lowerdeck.ir import Builder, Value, dims

_aten = torch.ops.aten
_RESHAPES = (_aten.view.default, _aten.reshape.default)
_WHOLE_REDUCTIONS = (_aten.sum.default, _aten.mean.default, _aten.max.default, _aten.min.default)


def require_same_rank(b: Builder, squeeze: fx.Node, x: Value) -> None:
    """Fail the call if PyTorch would drop an axis of `x` that export kept, and that matters."""
    if not x.type.depends_on_data or all(_ignores_rank(user, squeeze) for user in squeeze.users):
        return
    given: Any = squeeze.args[1] if len(squeeze.args) > 1 else squeeze.kwargs.get("dim")
    axes = range(x.rank) if given is None else given if isinstance(given, list) else [given]
    problem = (
        "`squeeze` would drop an axis because exactly one element is selected, and a compiled "
        "model cannot change a tensor's rank. Name the other axis, as in `squeeze(1)`"
    )
    for size in (x.shape[axis] for axis in axes):
        if dims.depends_on_data(size) and dims.may_equal(size, 1):
            b.check(b.not_equal(b.tensor(size, torch.int64), 1), message=located(problem, b.origin))


def _ignores_rank(user: fx.Node, squeezed: fx.Node) -> bool:
    """Return whether a call gives the same result with and without an axis of size 1."""
    if user.target is _aten.index_select.default:
        return user.args[0] is not squeezed
    if user.target is _aten.flatten.using_ints:
        return len(user.args) == 1 and not user.kwargs
    return user.target in (*_RESHAPES, *_WHOLE_REDUCTIONS)
