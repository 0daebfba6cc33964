"""Keeps the user's calibration batches, so that a compile can read them more than once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

import torch
from torch.utils import _pytree as pytree

_MOST_BYTES = 256 << 20
_FEWEST_BATCHES = 8


class Recording:
    """The batches of a generator or a data loader, copied as they are first read.

    The first reading gives every batch. Later ones give those that were kept, which are the first
    256 MB, so that a long stream need not fit in memory.
    """

    def __init__(self, source: Iterable[Any]) -> None:
        self.kept: list[Any] = []
        self._source, self._bytes = source, 0
        self._unread: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        yield from list(self.kept)
        if self._unread is None:
            self._unread = iter(self._source)
        for batch in self._unread:
            if self._bytes < _MOST_BYTES or len(self.kept) < _FEWEST_BATCHES:
                # A generator may fill the same tensor again for its next batch.
                # A tokenizer's result is a mapping of a class that pytree does not look into.
                plain = dict(batch) if isinstance(batch, Mapping) else batch
                self.kept.append(pytree.tree_map_only(torch.Tensor, self._copy, plain))
            yield batch

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        self._bytes += tensor.numel() * tensor.element_size()
        return tensor.detach().clone()


class _SizedRecording(Recording):
    """A recording whose source has a length, which the progress bar shows."""

    def __len__(self) -> int:
        assert isinstance(self._source, Sized)
        return len(self._source)


def recorded(calibration: Any) -> Any:
    """Return `calibration` in a form that can be read again. An invalid one is left to fail."""
    if isinstance(calibration, Mapping):
        return {name: recorded(batches) for name, batches in calibration.items()}
    if isinstance(calibration, Sequence | Recording | torch.Tensor) or not isinstance(
        calibration, Iterable
    ):
        return calibration
    return (_SizedRecording if isinstance(calibration, Sized) else Recording)(calibration)


def kept_batches(batches: Iterable[Any]) -> Sequence[Any]:
    """Return the batches that can be read again, of one method's `recorded` calibration."""
    return batches.kept if isinstance(batches, Recording) else list(batches)
