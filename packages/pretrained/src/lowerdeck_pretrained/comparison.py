"""Judges a compiled model's results against those of `transformers`, by the task's own measure."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lowerdeck.verification import TOLERANCE, relative_error

_MOST_DIVERGENCE = 0.5
"""In nats. This raises a language model's perplexity by about two thirds."""
_MOST_MISSES = 0.25
_LEAST_COSINE = 0.85


@dataclass(frozen=True)
class Comparison:
    """How a compiled model's results compare with those of `transformers`."""

    ok: bool
    """Whether the compiled model passes."""
    text: str
    """What was compared, the measures that were found, and their limits."""

    def __str__(self) -> str:
        return f"{'Matches' if self.ok else 'DOES NOT match'} transformers {self.text}"


Measure = Callable[[Tensor, Tensor], Comparison]
"""A function that judges the compiled model's results, in rows, against the library's."""


def by_rounding_error(actual: Tensor, expected: Tensor) -> Comparison:
    """Judge a float model, which may differ only by rounding."""
    error = relative_error(actual, expected)
    return Comparison(
        error <= TOLERANCE,
        f"on {len(expected)} results: relative error {error:.1e} (limit {TOLERANCE:.0e})",
    )


def by_perplexity(actual: Tensor, expected: Tensor) -> Comparison:
    """Judge the logits of tokens by the perplexity on text that the float model would write."""
    divergence = _divergence(actual, expected)
    ratio, limit = (math.exp(min(nats, 99)) for nats in (divergence, _MOST_DIVERGENCE))
    return Comparison(
        divergence <= _MOST_DIVERGENCE,
        f"on {len(expected)} tokens: perplexity {ratio:.3f} times the float model's "
        f"(limit {limit:.2f}), top-1 agreement {_agreement(actual, expected):.0%}",
    )


def by_top_class(actual: Tensor, expected: Tensor) -> Comparison:
    """Judge a classifier by the classes that it picks. Either side of a near tie is right."""
    if expected.shape[1] == 1:
        # A single logit decides between two classes.
        actual, expected = F.pad(actual, (1, 0)), F.pad(expected, (1, 0))
    chosen = expected.gather(1, actual.argmax(1, keepdim=True))[:, 0]
    misses = float((expected.amax(1) - chosen > math.log(2)).float().mean())
    divergence = _divergence(actual, expected)
    return Comparison(
        misses <= _MOST_MISSES and divergence <= _MOST_DIVERGENCE,
        f"on {len(expected)} samples: top-1 agreement {_agreement(actual, expected):.0%}, a class "
        f"under half as likely as the best in {misses:.0%} (limit {_MOST_MISSES:.0%}), "
        f"KL divergence {divergence:.2g} (limit {_MOST_DIVERGENCE})",
    )


def by_similarity(actual: Tensor, expected: Tensor) -> Comparison:
    """Judge embeddings by their directions, and by which sentence each is nearest to."""
    # Some models put all sentences close together, so that any two have a cosine near 1.
    centre = expected.mean(0) if len(expected.unique(dim=0)) > 1 else 0
    cosine = float(F.cosine_similarity(actual - centre, expected - centre).mean())
    similarities = [(x @ x.T).fill_diagonal_(-1) for x in map(F.normalize, (actual, expected))]
    return Comparison(
        cosine >= _LEAST_COSINE,
        f"on {len(expected)} sentences: cosine about their mean {cosine:.4f} "
        f"(limit {_LEAST_COSINE}), the same nearest neighbour for {_agreement(*similarities):.0%}",
    )


def _divergence(actual: Tensor, expected: Tensor) -> float:
    """Return the mean KL divergence of rows of logits, or infinity if some are not numbers."""
    nats = F.kl_div(actual.log_softmax(1), expected.softmax(1), reduction="batchmean")
    return float(nats.nan_to_num(torch.inf, torch.inf).clamp(min=0))


def _agreement(actual: Tensor, expected: Tensor) -> float:
    return float((actual.argmax(1) == expected.argmax(1)).float().mean())
