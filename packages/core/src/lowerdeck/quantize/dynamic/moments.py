"""The statistics of a layer's input that smoothing and error feedback need."""

import torch

_MOST_CORRELATED_COLUMNS = 1 << 14
"""A wider input's matrix of products would take over 1 GB, so only its diagonal is kept."""
_SAMPLED_ROWS = 256
_LOUDEST_ROW = 4.0
"""A row counts with at most this many times the median norm in its batch.

A transformer's first token can be a thousand times louder than the others, and would hide them.
"""


class Moments:
    """The second moments of the rows that some layers read, and an even sample of those rows."""

    def __init__(self, columns: int) -> None:
        self.count = 0
        """The number of rows seen."""
        self.sums = torch.zeros(columns)
        """The sum of each column."""
        self.squares = torch.zeros(columns)
        """The sum of each column's squares."""
        is_narrow = columns <= _MOST_CORRELATED_COLUMNS
        self.products = torch.zeros(columns, columns) if is_narrow else None
        """The sum of the products of each pair of columns."""
        self.sample = torch.zeros(0, columns)
        self._priorities = torch.zeros(0)
        self._generator = torch.Generator().manual_seed(0)

    @staticmethod
    def bytes_for(columns: int) -> int:
        """Return the memory that the moments of so many columns take."""
        return 4 * columns * (_SAMPLED_ROWS + columns * (columns <= _MOST_CORRELATED_COLUMNS))

    @property
    def is_usable(self) -> bool:
        """Whether some row was not zero, and no sum has overflowed."""
        return bool(0 < self.squares.sum() < torch.inf)

    def add(self, tensor: torch.Tensor) -> None:
        """Add a tensor's rows, except those of zeros, and the NaN of a branch that is not taken."""
        rows = tensor.reshape(-1, len(self.squares))
        norms = rows.norm(dim=1)
        if not (counts := (norms > 0) & norms.isfinite()).any():
            return
        norms = norms[counts]
        rows = rows[counts] * (_LOUDEST_ROW * norms.median() / norms).clamp(max=1)[:, None]
        self.count += len(rows)
        self.sums += rows.sum(0)
        self.squares += rows.square().sum(0)
        if self.products is not None:
            self.products.addmm_(rows.T, rows)
        priorities = torch.cat([self._priorities, torch.rand(len(rows), generator=self._generator)])
        self._priorities, kept = priorities.topk(min(len(priorities), _SAMPLED_ROWS))
        self.sample = torch.cat([self.sample, rows])[kept]

    def center(self) -> torch.Tensor:
        """Make these the moments of the input less its columns' means, and return those."""
        means = self.sums / self.count
        self.squares.sub_(self.sums * means).clamp_(min=0)
        self.sample -= means
        if self.products is not None:
            self.products.addr_(self.sums, means, alpha=-1).diagonal().copy_(self.squares)
        self.sums.zero_()
        return means

    def divide(self, factors: torch.Tensor) -> None:
        """Make these the moments of the input with each column divided by its factor."""
        self.sums /= factors
        self.squares /= factors.square()
        self.sample /= factors
        if self.products is not None:
            self.products.div_(factors).div_(factors[:, None])
