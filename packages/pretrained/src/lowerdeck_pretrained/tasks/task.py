"""What every task provides, and the limits on length that the tasks on text share."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowerdeck import LowerdeckError
from lowerdeck_pretrained.comparison import Measure

Call = tuple[Tensor, ...]
"""The inputs of one call of a method."""
Runners = Mapping[str, Callable[..., Tensor]]
"""The compiled methods, by name."""

DEFAULT_LENGTH = 512
"""The most tokens in a sentence, unless the model or the user sets another limit."""


@dataclass(frozen=True)
class Request:
    """What the user and the target ask of a task."""

    context: int | None = None
    calibration: Sequence[Path] = ()
    has_dynamic_shapes: bool = True
    """Whether the target takes inputs whose length varies."""


@dataclass(frozen=True)
class Method:
    """One method of the file, as `lowerdeck.compile` takes it."""

    module: nn.Module
    example: Call
    """Real inputs, since the compile checks a quantized model on them."""
    dynamic_shapes: Any = None


@dataclass
class Interface:
    """What an app sees of a compiled model."""

    summary: str
    """A phrase that names the task and its limits, such as "a classifier of 1000 classes"."""
    methods: Mapping[str, Method]
    constants: Mapping[str, Any] = field(default_factory=dict)
    """The constant methods that a runner reads."""
    labels: Sequence[str] = ()
    """For a classifier, the name of each class."""


class Task(ABC):
    """A loaded model, with the methods that an app calls and the data that tests them."""

    interface: Interface
    measure: Measure
    """The judge of a quantized model's results."""

    @abstractmethod
    def calibration(self) -> Mapping[str, Sequence[Call]]:
        """Return each method's calls on the user's calibration data."""

    @abstractmethod
    def results(self, compiled: Runners) -> tuple[Tensor, Tensor]:
        """Call the compiled methods as an app does. Return their results and the library's own.

        Each has one row for each token or sample.
        """


def context_length(requested: int | None, limit: int | None, default: int) -> int:
    """Return how many tokens the file holds, given the most that the model has positions for."""
    if requested is None:
        return min(default, limit or default)
    if limit and requested > limit:
        raise LowerdeckError(
            f"The model has positions for {limit} tokens, so it cannot have a context of "
            f"{requested}. Give --context {limit} or less."
        )
    return requested


def position_limit(config: Any) -> int | None:
    """Return how many positions a model has, or None if its positions are only relative."""
    # Beyond its original length, LongRoPE changes all positions, and the library fills a new cache.
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [
        rope.get("rope_type") == "longrope" and rope.get("original_max_position_embeddings"),
        getattr(config, "max_target_positions", None),
        getattr(config, "max_position_embeddings", None),
    ]
    return next((limit for limit in limits if limit and limit > 0), None)


def labels_of(config: Any) -> list[str]:
    """Return the names of a classifier's classes, in the order of its logits."""
    return [str(config.id2label.get(index, index)) for index in range(config.num_labels)]


def eos_ids(model: Any, tokenizer: Any) -> list[int]:
    """Return the tokens at which the library's `generate` stops, or else the tokenizer's last."""
    ids = model.generation_config.eos_token_id
    ids = tokenizer.eos_token_id if ids is None else ids
    return [] if ids is None else torch.tensor(ids).flatten().tolist()


def in_vocabulary(tokens: Tensor, model: Any) -> Tensor:
    """Return sample tokens that the model has embeddings for, and warn if some had none."""
    size: int = model.config.get_text_config().vocab_size
    if bool((tokens >= size).any()):
        warnings.warn(
            f"The tokenizer gives ids beyond the model's {size} embeddings, on which a call fails. "
            "Check that it belongs to this model.",
            stacklevel=1,
        )
    return tokens % size
