"""Causal language models, in the form that ExecuTorch's `TextLLMRunner` calls."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from lowerdeck import LowerdeckError
from lowerdeck_pretrained import samples
from lowerdeck_pretrained.cache import KeyValueCache
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.comparison import by_perplexity
from lowerdeck_pretrained.tasks.task import (
    Call,
    Interface,
    Method,
    Request,
    Runners,
    Task,
    context_length,
    eos_ids,
    in_vocabulary,
    position_limit,
)

_DEFAULT_CONTEXT = 2048
_CHUNK = 128
"""The most tokens in one call. A runner splits a longer prompt, and memory is planned for this."""
_PASSAGE, _MOST_PASSAGES = 512, 8
"""Calibration reads this many tokens from position 0, at up to so many places in the text."""
_CALIBRATION_CHUNK = 64
_VERIFIED_STEPS = 32


class NextToken(nn.Module):
    """A language model with its cache inside, which scores the token after the given ones."""

    def __init__(self, model: Any, context: int) -> None:
        super().__init__()
        self.model = model
        filled = model(input_ids=torch.zeros(1, 1, dtype=torch.int64), use_cache=True).get("cache")
        self.cache = KeyValueCache(filled, context, model)
        self._parameters_taken = set(inspect.signature(model.forward).parameters)

    def forward(self, tokens: Tensor, position: Tensor) -> Tensor:
        """Take int64[1, n] tokens and their first position. Return [1, 1, vocabulary] logits."""
        count = tokens.shape[1]
        optional = {
            "position_ids": (torch.arange(count) + position).unsqueeze(0),
            "logits_to_keep": 1,
        }
        logits: Tensor = self.model(
            input_ids=tokens,
            cache=self.cache.at(position, count),
            use_cache=True,
            **{name: x for name, x in optional.items() if name in self._parameters_taken},
        ).logits
        return logits[:, -1:]


class LanguageModel(Task):
    """A model that continues a text."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        config = checkpoint.config.get_text_config(decoder=True)
        context = context_length(request.context, position_limit(config), _DEFAULT_CONTEXT)
        self._tokenizer, self._context = checkpoint.tokenizer(), context
        text = samples.read_text(request.calibration)
        self._model = checkpoint.model(AutoModelForCausalLM)
        self._chunk = min(_CHUNK, context) if request.has_dynamic_shapes else 1
        self._passages, self._unseen = self._split(text)
        self.measure = by_perplexity

        example = (
            self._unseen[0][:, : min(self._chunk, _CALIBRATION_CHUNK)].clone(),
            torch.tensor([0]),
        )
        shapes = None
        if self._chunk > 1:
            shapes = {1: torch.export.Dim("tokens", min=1, max=self._chunk)}, None
        constants = {
            "get_max_seq_len": self._chunk,
            "get_max_context_len": context,
            "get_vocab_size": config.vocab_size,
            "get_bos_id": self._tokenizer.bos_token_id,
            "get_eos_ids": eos_ids(self._model, self._tokenizer) or None,
            "enable_dynamic_shape": self._chunk > 1,
            "use_kv_cache": True,
        }
        self.interface = Interface(
            f"a language model with a context of {context} tokens, up to {self._chunk} in a call",
            {"forward": Method(NextToken(self._model, context).eval(), example, shapes)},
            {name: value for name, value in constants.items() if value is not None},
        )

    def _split(self, text: str) -> tuple[list[Tensor], list[Tensor]]:
        """Cut a text into passages of shape [1, n]: some to calibrate on, and two to verify on."""
        encoding = self._tokenizer(text, add_special_tokens=False, verbose=False)
        tokens = in_vocabulary(torch.tensor([encoding["input_ids"]]), self._model)
        if tokens.numel() < 2:
            raise LowerdeckError(
                f"The text makes only {tokens.numel()} tokens. Calibrate on a few thousand."
            )
        # Models that were trained with a first token, such as Gemma, go astray without it.
        bos = self._tokenizer.bos_token_id
        start = torch.tensor([[bos] if bos in self._tokenizer("a")["input_ids"][:1] else []]).long()
        length = min(_PASSAGE, self._context) - start.numel()
        passages = [torch.cat([start, part], dim=1) for part in tokens.split(length, dim=1)]
        most = _MOST_PASSAGES * _PASSAGE // length
        chosen = samples.spread([x for x in passages if x.numel() > 1], most + 2)
        if len(chosen) < most + 2:
            return chosen, [chosen[0], chosen[len(chosen) // 2]]
        unseen = [chosen.pop(most // 2), chosen.pop(0)]
        return chosen, unseen

    def calibration(self) -> Mapping[str, Sequence[Call]]:
        chunk = min(self._chunk, _CALIBRATION_CHUNK)
        return {"forward": [call for x in self._passages for call in _calls(x, x.numel(), chunk)]}

    def results(self, compiled: Runners) -> tuple[Tensor, Tensor]:
        """Read a prompt of more than one chunk, and then a short one over the same cache.

        Each prompt is followed by single tokens.
        """
        actual, expected = [], []
        for passage, longest in zip(self._unseen, (self._chunk + 7, 3), strict=True):
            prompt = min(longest, max(passage.numel() - _VERIFIED_STEPS, passage.numel() // 2))
            tokens = passage[:, : prompt + _VERIFIED_STEPS]
            calls = list(_calls(tokens, prompt, self._chunk))
            actual += [compiled["forward"](*call)[0] for call in calls]
            last_tokens = [end - 1 for end in accumulate(call[0].numel() for call in calls)]
            expected.append(self._model(input_ids=tokens, use_cache=False).logits[0, last_tokens])
        return torch.cat(actual), torch.cat(expected)


def _calls(tokens: Tensor, prompt: int, chunk: int) -> Iterator[Call]:
    """Yield the calls that read the first `prompt` tokens in chunks, and the rest one by one."""
    starts = [*range(0, prompt, chunk), *range(prompt, tokens.numel())]
    for start, end in zip(starts, [*starts[1:], tokens.numel()], strict=True):
        yield tokens[:, start:end].clone(), torch.tensor([start])
