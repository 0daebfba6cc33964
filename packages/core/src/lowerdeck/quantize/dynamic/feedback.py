"""Rounds a matrix column by column, so that later columns make up for the errors of earlier ones.

This is GPTQ (Frantar et al., 2022). With the input's second moments H, a row of weights whose
errors are e adds e H e' to the squared error of the layer's result. Write H = U D U', with U upper
triangular and ones on its diagonal. The cost is then the sum of D[k] (e U)[k]^2, and term k depends
only on the columns up to k. So each column in turn is rounded to make its own term least.
"""

from dataclasses import dataclass

import torch

from lowerdeck.ir import Quantization
from lowerdeck.quantize import weights
from lowerdeck.quantize.dynamic.moments import Moments

_COLUMNS_AT_ONCE = 32
_ELEMENTS_AT_ONCE = 1 << 22
_LEAST_DAMPING = 0.01
_DAMPING_FOR_ONE_ROW_A_COLUMN = 0.25
_QUIETEST_COLUMN = 0.01
"""A column counts as having at least this share of the median's energy, as it may on other data."""


@dataclass(frozen=True)
class Feedback:
    """How the rounding error of each column of a layer's weights is passed to the later ones."""

    order: torch.Tensor
    """The columns in the order of rounding: the loudest first, while many can make up for them."""
    shares: torch.Tensor
    """In that order, row k holds the share of each earlier column's error that column k takes."""
    costs: torch.Tensor
    """In the matrix's own order, the cost of the squared error that stays in each column."""

    @staticmethod
    def of(moments: Moments) -> "Feedback | None":
        """Return the feedback for inputs with these moments, or None if they do not give one."""
        if moments.products is None:
            return None
        squares = moments.squares
        order = squares.argsort(descending=True, stable=True)
        backwards, typical = order.flip(0), squares[squares > 0].median()
        products = moments.products[backwards][:, backwards] / typical
        # The fewer the rows, the more of their correlation is chance, and the less it is trusted.
        damping = _LEAST_DAMPING + _DAMPING_FOR_ONE_ROW_A_COLUMN * len(squares) / moments.count
        products.diagonal().mul_(1 + damping).add_(_QUIETEST_COLUMN)
        lower, failure = torch.linalg.cholesky_ex(products)
        if failure or not lower.isfinite().all():
            return None
        upper = lower.flip(0, 1)
        roots = upper.diagonal()
        return Feedback(order, (upper / roots).T.contiguous(), roots.square()[order.argsort()])

    def round(self, weight: torch.Tensor, quant: Quantization) -> torch.Tensor:
        """Return the integers to store for a matrix, whose scales `quant` has."""
        scales, count = quant.scales.view(len(weight), -1), _ELEMENTS_AT_ONCE // weight.shape[1]
        parts = zip(weight.split(count), scales.split(count), strict=True)
        return torch.cat([self._round_rows(rows, each, quant) for rows, each in parts])

    def _round_rows(
        self, rows: torch.Tensor, scales: torch.Tensor, quant: Quantization
    ) -> torch.Tensor:
        columns, limits = rows.shape[1], weights.step_limits(quant)
        # Each column becomes a row here, so that every step reads contiguous memory.
        errors = rows.T.contiguous()[self.order]
        steps = scales.T.contiguous()[self.order // (quant.block or columns)]
        levels = errors.clone()
        for start in range(0, columns, _COLUMNS_AT_ONCE):
            stop = min(start + _COLUMNS_AT_ONCE, columns)
            levels[start:stop].addmm_(self.shares[start:stop, :start], errors[:start])
            for k in range(start, stop):
                level, step = levels[k], steps[k]
                level.addmv_(errors[start:k].T, self.shares[k, start:k])
                level.div_(step).round_().clamp_(*limits)
                errors[k].addcmul_(level, step, value=-1)
        return levels.to(quant.dtype)[self.order.argsort()].T.contiguous()
