"""The one store of the calibration batches, read by calibration, the check and `verify`."""

import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, TypeVar

import torch
from torch.utils import _pytree as pytree

from lowerdeck.errors import LowerdeckError
from lowerdeck.frontend.inputs import check_inputs
from lowerdeck.frontend.methods import by_method
from lowerdeck.ir import Port

MOST_HELD_OUT = 4
"""The check treats up to this many batches, at the end of the calibration data, as unseen."""

_MOST_BYTES = 256 << 20
_FEWEST_BATCHES = 4
_GLITCH = 8
"""A call with an input of this many times the usual size is one that a range may rightly clip."""

_Call = TypeVar("_Call", bound=Sequence[Any])


class Batches:
    """One method's calibration batches, which can be read any number of times.

    A list is used as it is. A generator or a data loader is read once, and its batches are copied.
    So that a long stream need not fit in memory, only its first 256 MB and its last few batches are
    there for a second reading.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        if isinstance(source, torch.Tensor | Mapping | str) or not isinstance(source, Iterable):
            raise LowerdeckError(
                "`calibration` is a list of batches, each a tuple of inputs, not a "
                f"{type(source).__name__}. For samples stacked in one tensor, give "
                "`samples.split(1)`."
            )
        self.count = len(source) if isinstance(source, Sized) else None
        """The number of batches, if the source tells it in advance."""
        is_listed = isinstance(source, list | tuple)
        self._first = list(source) if is_listed else []
        self._last: deque[Any] = deque(maxlen=MOST_HELD_OUT)
        self._unread = iter(()) if is_listed else _when_read(source)
        self._bytes = 0

    def __iter__(self) -> Iterator[Any]:
        yield from [*self._first, *self._last]
        for batch in self._unread:
            # A generator may fill the same tensor again for its next batch.
            copy = copied(batch)
            has_room = self._bytes < _MOST_BYTES or len(self._first) < _FEWEST_BATCHES
            (self._first if has_room else self._last).append(copy)
            self._bytes += _bytes_of(copy)
            yield copy

    def excerpt(self, most_batches: int, most_bytes: int) -> tuple[list[Any], bool]:
        """Return copies of the first batches, within both limits, and whether those are all."""
        copies: list[Any] = []
        for batch in self:
            most_bytes -= _bytes_of(batch)
            if most_bytes < 0 or len(copies) == most_batches:
                return copies, False
            copies.append(copied(batch))
        return copies, True


def batches_by_method(calibration: Any, names: Sequence[str]) -> dict[str, Batches]:
    """Return the batches of each method that has some, in the order of the methods.

    `calibration` is the user's argument, or an earlier result of this function.
    """
    if calibration is None:
        return {}
    is_named = isinstance(calibration, Mapping) and set(calibration) == set(names)
    if len(names) == 1 and not is_named:
        calibration = {names[0]: calibration}
    given = by_method("calibration", calibration, list(names))
    return {
        name: given[name] if isinstance(given[name], Batches) else Batches(given[name])
        for name in names
        if name in given
    }


def checked_batch(ports: Sequence[Port], batch: Any) -> list[Any]:
    """Check a batch, and return its flat inputs. It may leave out those fixed at export."""
    names = [port.name for port in ports if port.type]
    is_by_name = isinstance(batch, Mapping) and set(names) <= set(batch)
    inputs = [batch[name] for name in names] if is_by_name else pytree.tree_leaves(batch)
    if len(inputs) == len(names):
        tensors = iter(inputs)
        inputs = [next(tensors) if port.type else port.literal for port in ports]
    check_inputs([port.real for port in ports], inputs)
    for port, x in zip(ports, inputs, strict=True):
        # Minus infinity is allowed, since attention masks hold it.
        if port.type and x.is_floating_point() and not (x < torch.inf).all():
            found = "NaN" if x.isnan().any() else "infinity"
            raise LowerdeckError(f"The input `{port.name}` has {found}. Drop or repair the sample.")
    return inputs


def graph_inputs(ports: Sequence[Port], inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Return copies of a call's tensors, in the graph's own layout and float type."""
    return [
        (x.movedim(1, -1) if port.channels_last else x).detach().to(port.type.real.dtype, copy=True)
        for port, x in zip(ports, inputs, strict=True)
        if port.type
    ]


def model_inputs(ports: Sequence[Port], call: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the tensors of a graph's call as a batch, in the model's own layout and types."""
    tensor_ports = [(port, real) for port in ports if (real := port.real.type)]
    return [
        (x.movedim(-1, 1) if port.channels_last else x).to(real.dtype)
        for (port, real), x in zip(tensor_ports, call, strict=True)
    ]


def copied(batch: Any) -> Any:
    """Return a batch or a call's inputs with each tensor copied."""
    # A tokenizer's result is a mapping of a class that pytree does not look into.
    plain = dict(batch) if isinstance(batch, Mapping) else batch
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), plain)


def without_glitches(calls: Sequence[_Call]) -> list[_Call]:
    """Return the calls, except the few in which a float input is far larger than in the others."""
    peaks = [list(map(_peak, call)) for call in calls]
    limits = [
        _GLITCH * statistics.median_high([peak for peak in column if peak] or [0.0])
        for column in zip(*peaks, strict=True)
    ]
    return [
        call
        for call, row in zip(calls, peaks, strict=True)
        if all(peak <= limit for peak, limit in zip(row, limits, strict=True))
    ]


def _when_read(source: Iterable[Any]) -> Iterator[Any]:
    """Put off `iter(source)`, which starts a data loader's workers, until a batch is needed."""
    yield from source


def _bytes_of(batch: Any) -> int:
    leaves = pytree.tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return sum(x.numel() * x.element_size() for x in leaves if isinstance(x, torch.Tensor))


def _peak(x: Any) -> float:
    is_measurable = isinstance(x, torch.Tensor) and x.is_floating_point() and x.numel()
    return float(x.nan_to_num(0, 0, 0).abs().max()) if is_measurable else 0.0
