"""Models that read a whole text in one call: sentence encoders and text classifiers."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from lowerdeck_pretrained import samples
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.comparison import by_similarity, by_top_class
from lowerdeck_pretrained.pooling import Pooling
from lowerdeck_pretrained.tasks.task import (
    DEFAULT_LENGTH,
    Call,
    Interface,
    Method,
    Request,
    Runners,
    Task,
    context_length,
    in_vocabulary,
    labels_of,
    position_limit,
)

_MOST_SENTENCES = 128
_PADDING = 3


class Embedder(nn.Module):
    """A model that returns one vector for a text."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        result = self.model(input_ids=input_ids, attention_mask=attention_mask)
        embedding: Tensor = self.pooling(result.last_hidden_state, attention_mask)
        return embedding


class Classifier(nn.Module):
    """A model that returns the logits of a text's classes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> Tensor:
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        logits: Tensor = self.model(input_ids, attention_mask=attention_mask, **types).logits
        return logits


class _TextEncoder(Task):
    """A model whose one method takes tokens and their mask."""

    def _prepare(
        self,
        module: Embedder | Classifier,
        tokenizer: Any,
        request: Request,
        usual_length: int,
        takes_pairs: bool = False,
    ) -> tuple[Method, str]:
        """Tokenize the samples. Return the method, and a phrase about the lengths that it takes."""
        self._module, self._pad_token = module.eval(), tokenizer.pad_token_id or 0
        self._length = context_length(request.context, _limit(module.model), usual_length)
        self._is_dynamic = request.has_dynamic_shapes
        sentences = samples.read_sentences(request.calibration, _MOST_SENTENCES)
        names = ["input_ids", "attention_mask", *(["token_type_ids"] if takes_pairs else [])]
        calls = []
        for index, sentence in enumerate(sentences):
            second = sentences[index - 1] if takes_pairs and index % 3 == 1 else None
            encoding = tokenizer(
                sentence,
                second,
                truncation=True,
                max_length=self._length,
                return_attention_mask=True,
                return_tensors="pt",
            )
            encoding["input_ids"] = in_vocabulary(encoding["input_ids"], module.model)
            calls.append(tuple(encoding[name] for name in names))
        self._calls, self._unseen = samples.held_out(calls)
        example = self._padded(max(self._unseen, key=lambda call: call[0].numel()), 1)
        if not self._is_dynamic:
            return Method(module, example), f"texts padded to {self._length} tokens"
        shapes = ({1: torch.export.Dim("tokens", min=1, max=self._length)},) * len(names)
        return Method(module, example, shapes), f"texts of up to {self._length} tokens"

    def _padded(self, call: Call, index: int) -> Call:
        """Pad a call to the target's fixed length, or else every other call by a few tokens."""
        room = self._length - call[0].numel()
        padding = min(room, _PADDING * (index % 2)) if self._is_dynamic else room
        tokens, *others = call
        return (
            F.pad(tokens, (0, padding), value=self._pad_token),
            *(F.pad(x, (0, padding)) for x in others),
        )

    def calibration(self) -> Mapping[str, Sequence[Call]]:
        return {"forward": [self._padded(call, i) for i, call in enumerate(self._calls)]}

    def results(self, compiled: Runners) -> tuple[Tensor, Tensor]:
        """Run sentences of many lengths. Only the compiled model gets any padding."""
        actual = [compiled["forward"](*self._padded(x, i)) for i, x in enumerate(self._unseen)]
        return torch.cat(actual), torch.cat([self._module(*call) for call in self._unseen])


class SentenceEncoder(_TextEncoder):
    """A model that embeds a text, for search or clustering."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        tokenizer, pooling = checkpoint.tokenizer(), Pooling(checkpoint)
        # Of an encoder-decoder, this class loads only the encoder.
        is_listed = type(checkpoint.config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING
        auto_class = transformers.AutoModelForTextEncoding if is_listed else transformers.AutoModel
        checkpoint.config.use_cache = False
        module = Embedder(checkpoint.model(auto_class, unused="pooler."), pooling)
        settings = checkpoint.json("sentence_bert_config.json") or {}
        usual_length = min(settings.get("max_seq_length") or DEFAULT_LENGTH, DEFAULT_LENGTH)
        method, lengths = self._prepare(module, tokenizer, request, usual_length)
        self.measure = by_similarity
        self.interface = Interface(
            f"a sentence encoder for {lengths}, with {pooling.summary}", {"forward": method}
        )


class TextClassifier(_TextEncoder):
    """A model that labels a text, or scores a pair of texts."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        tokenizer, labels = checkpoint.tokenizer(), labels_of(checkpoint.config)
        checkpoint.config.use_cache = False
        model = checkpoint.model(transformers.AutoModelForSequenceClassification)
        takes_pairs = all(
            "token_type_ids" in names
            for names in (tokenizer.model_input_names, inspect.signature(model.forward).parameters)
        )
        method, lengths = self._prepare(
            Classifier(model), tokenizer, request, DEFAULT_LENGTH, takes_pairs
        )
        self.measure = by_top_class
        self.interface = Interface(
            f"a classifier of {lengths}, with {len(labels)} outputs",
            {"forward": method},
            labels=labels,
        )


def _limit(model: Any) -> int | None:
    """Return the most tokens that a model reads."""
    limit = position_limit(model.config)
    for name, table in model.named_modules():
        # A table of positions that has a row for padding numbers the tokens from the next row.
        is_offset = isinstance(table, nn.Embedding) and table.padding_idx is not None
        if limit and is_offset and name.endswith("position_embeddings"):
            return int(limit - table.padding_idx - 1)
    return limit
