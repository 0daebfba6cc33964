"""Lets calibration read the user's batches more than once, even if they come from a generator."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

_MOST_KEPT_BYTES = 256 << 20


class Replay:
    """Yields all the batches the first time, and afterwards the copies that it kept of them.

    If the copies would take more than `most_bytes`, evenly spaced ones are kept.
    """

    def __init__(self, batches: Iterable[Any], most_bytes: int = _MOST_KEPT_BYTES) -> None:
        self._batches, self._most_bytes = batches, most_bytes

    def __iter__(self) -> Iterator[Any]:
        return iter(self._batches) if isinstance(self._batches, Sequence) else self._first_pass()

    def _first_pass(self) -> Iterator[Any]:
        kept: list[Any] = []
        stride, size = 1, 0
        for number, batch in enumerate(self._batches):
            if number % stride == 0:
                # A generator may fill the same tensor again for its next batch.
                kept.append(_copy(batch))
                size += _bytes(kept[-1])
                if size > self._most_bytes and len(kept) > 1:
                    kept, stride = kept[::2], 2 * stride
                    size = _bytes(kept)
            yield batch
        self._batches = kept


def _copy(batch: Any) -> Any:
    # A tokenizer's result is a mapping of a class that pytree does not look into.
    batch = dict(batch) if isinstance(batch, Mapping) else batch
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), batch)


def _bytes(batches: Any) -> int:
    return sum(x.nbytes for x in pytree.tree_leaves(batches) if isinstance(x, torch.Tensor))
