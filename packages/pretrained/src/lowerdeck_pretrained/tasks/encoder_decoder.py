"""Encoder-decoder models for speech and text, in the form that ExecuTorch's speech runner calls."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoFeatureExtractor,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    EncoderDecoderCache,
)
from transformers.modeling_outputs import BaseModelOutput

from lowerdeck import LowerdeckError
from lowerdeck_pretrained import samples
from lowerdeck_pretrained.cache import KeyValueCache
from lowerdeck_pretrained.checkpoint import Checkpoint
from lowerdeck_pretrained.comparison import by_perplexity
from lowerdeck_pretrained.cross_attention import CrossAttentionCache
from lowerdeck_pretrained.tasks.task import (
    DEFAULT_LENGTH,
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

_MOST_RECORDINGS, _MOST_SENTENCES = 16, 32
_FEWEST_TOKENS, _MOST_TOKENS = 8, 16
_UTTERANCE_SECONDS = 30


class Encoder(nn.Module):
    """A model's encoder, with one input and one output."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor) -> Tensor:
        encoded: Tensor = self.model.get_encoder()(features).last_hidden_state
        return encoded


class Decoder(nn.Module):
    """A model's decoder with its caches inside, which scores the token after the given one."""

    def __init__(self, model: Any, example: Call, context: int, encoded_rows: int) -> None:
        super().__init__()
        self.model = model

        def fill_own_cache() -> Any:
            return _decode(model, example[0], example[1], cache=None).cache

        self.cross_attention = CrossAttentionCache(model, fill_own_cache, encoded_rows)
        self.self_attention = KeyValueCache(fill_own_cache().self_attention_cache, context, model)

    def forward(self, token: Tensor, encoder_output: Tensor, position: Tensor) -> Tensor:
        """Take an int64[1, 1] token and its position. Return [1, 1, vocabulary] logits."""
        cache = EncoderDecoderCache(
            self.self_attention.at(position, 1), self.cross_attention.at(position, encoder_output)
        )
        logits: Tensor = _decode(self.model, token, encoder_output, cache).logits
        return logits


def _decode(model: Any, token: Tensor, encoded: Any, cache: Any) -> Any:
    return model(
        decoder_input_ids=token,
        encoder_outputs=BaseModelOutput(last_hidden_state=encoded),
        cache=cache,
        use_cache=True,
    )


class _EncoderDecoder(Task):
    """A model that encodes its input once, and then writes a text token by token."""

    def __init__(
        self,
        kind: str,
        model: Any,
        tokenizer: Any,
        inputs: Sequence[Tensor],
        context: int,
        has_dynamic_input: bool,
    ) -> None:
        self._model, self._encoder, self._context = model, Encoder(model).eval(), context
        self._inputs, unseen = samples.held_out(inputs)
        # The second input is the shorter one, so that anything left from the first would show.
        by_length = sorted(unseen, key=Tensor.numel, reverse=True)
        self._unseen = [by_length[0], by_length[-1]]
        self._eos_ids, self._start = eos_ids(model, tokenizer), _start_token(model)
        self.measure = by_perplexity

        encoded = self._encoder(self._unseen[0])
        example = torch.tensor([[self._start]]), encoded, torch.tensor([0])
        length = {1: torch.export.Dim("tokens", min=1, max=context)} if has_dynamic_input else None
        # Export assumes that a slice of dynamic length is never the whole, so one row is spare.
        rows = context + 1 if has_dynamic_input else encoded.shape[1]
        decoder = Decoder(model, example, context, rows).eval()
        constants = {
            "get_max_context_len": context,
            "get_vocab_size": model.config.get_text_config(decoder=True).vocab_size,
            "get_eos_ids": self._eos_ids,
            "decoder_start_token_id": self._start,
        }
        self.interface = Interface(
            f"{kind} of up to {context} tokens, which starts from the token {self._start}",
            {
                "encoder": Method(self._encoder, (self._unseen[0],), length and (length,)),
                "text_decoder": Method(decoder, example, length and (None, length, None)),
            },
            {name: value for name, value in constants.items() if value != []},
        )

    def _greedy(self, encoded: Tensor) -> Iterator[tuple[Call, Tensor]]:
        """Decode with the library's own cache. Yield each step as a call, with its logits."""
        token, cache = torch.tensor([[self._start]]), None
        for position in range(min(_MOST_TOKENS, self._context)):
            result = _decode(self._model, token, encoded, cache)
            yield (token, encoded, torch.tensor([position])), result.logits[0]
            scores = result.logits.clone()
            # A text may end at once, as that of silence does, and would then not test the cache.
            if position < _FEWEST_TOKENS:
                scores[..., self._eos_ids] = -torch.inf
            token, cache = scores.argmax(-1), result.cache
            if int(token) in self._eos_ids:
                return

    def calibration(self) -> Mapping[str, Sequence[Call]]:
        steps = [call for x in self._inputs for call, _ in self._greedy(self._encoder(x))]
        return {"encoder": [(x,) for x in self._inputs], "text_decoder": steps}

    def results(self, compiled: Runners) -> tuple[Tensor, Tensor]:
        """Run both methods on two inputs in turn, along the tokens that the library chooses."""
        actual, expected = [], []
        for features in self._unseen:
            encoded = compiled["encoder"](features)
            for (token, _, position), logits in self._greedy(self._encoder(features)):
                actual.append(compiled["text_decoder"](token, encoded, position)[0])
                expected.append(logits)
        return torch.cat(actual), torch.cat(expected)


class SpeechToText(_EncoderDecoder):
    """A model that transcribes the features of a recording, such as Whisper."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        context = context_length(request.context, position_limit(checkpoint.config), DEFAULT_LENGTH)
        tokenizer, extractor = checkpoint.tokenizer(), checkpoint.preprocessor(AutoFeatureExtractor)
        rate = extractor.sampling_rate
        length = getattr(extractor, "n_samples", _UTTERANCE_SECONDS * rate)

        def features_of(audio: samples.Audio) -> Iterator[Tensor]:
            for piece in torch.from_numpy(audio).split(length):
                padded = nn.functional.pad(piece, (0, length - len(piece))).numpy()
                extracted = extractor(padded, sampling_rate=rate, return_tensors="pt")
                yield extracted[extractor.model_input_names[0]]

        made = [x for audio in samples.made_audio(rate) for x in features_of(audio)]
        given = [
            x
            for path in samples.audio_files(request.calibration, _MOST_RECORDINGS)
            for x in (
                samples.read_arrays(path, made[0].shape)
                if path.suffix in samples.ARRAY_SUFFIXES
                else features_of(samples.read_audio(path, rate))
            )
        ]
        model = checkpoint.model(AutoModelForSpeechSeq2Seq)
        inputs = samples.spread(given, _MOST_RECORDINGS) or made
        super().__init__("a speech model with a text", model, tokenizer, inputs, context, False)


class TextToText(_EncoderDecoder):
    """A model that translates or summarizes a text, such as T5."""

    def __init__(self, checkpoint: Checkpoint, request: Request) -> None:
        context = context_length(request.context, position_limit(checkpoint.config), DEFAULT_LENGTH)
        tokenizer = checkpoint.tokenizer()
        sentences = samples.read_sentences(request.calibration, _MOST_SENTENCES)
        model = checkpoint.model(AutoModelForSeq2SeqLM)
        encodings = tokenizer(sentences, truncation=True, max_length=context)["input_ids"]
        inputs = [in_vocabulary(torch.tensor([ids]), model) for ids in encodings]
        super().__init__("an encoder-decoder with texts", model, tokenizer, inputs, context, True)


def _start_token(model: Any) -> int:
    """Return the token that the library's `generate` gives the decoder first."""
    config = model.generation_config
    for token in (config.decoder_start_token_id, config.bos_token_id):
        if token is not None:
            return int(token)
    raise LowerdeckError(
        "The model does not say which token its decoder starts from. Set `decoder_start_token_id` "
        "in its generation_config.json."
    )
