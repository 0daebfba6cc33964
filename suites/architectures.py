"""Architectures from `transformers`, unedited, with small configurations and random weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from suites.case import Case

_VOCABULARY = 100
_WIDTHS = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}
_TEXT = _WIDTHS | {"vocab_size": _VOCABULARY, "pad_token_id": 0, "max_position_embeddings": 64}
_GROUPED = _TEXT | {"num_key_value_heads": 2, "head_dim": 8}
_PATCHES = _WIDTHS | {"image_size": 32, "patch_size": 8}
_TWO_STACKS = {"d_model": 32, "vocab_size": _VOCABULARY, "pad_token_id": 0} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
_WAVES = _WIDTHS | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}


def _tokens(count: int = 12) -> Tensor:
    return torch.randint(3, _VOCABULARY, (1, count))


def _text() -> dict[str, Tensor]:
    length = torch.randint(6, 12, ())
    return {"input_ids": _tokens(), "attention_mask": (torch.arange(12) < length).long()[None]}


def _translation() -> dict[str, Tensor]:
    return _text() | {"decoder_input_ids": _tokens(5)}


def _floats(name: str, *shape: int) -> Callable[[], dict[str, Tensor]]:
    return lambda: {name: torch.randn(1, *shape)}


_image = _floats("pixel_values", 3, 32, 32)
_large_image = _floats("pixel_values", 3, 64, 64)
_wave = _floats("input_values", 400)


def _transcription() -> dict[str, Tensor]:
    return {"input_features": torch.randn(1, 16, 40), "decoder_input_ids": _tokens(5)}


@dataclass(frozen=True)
class _Architecture:
    head: str
    """The name of the model's class in `transformers`."""
    make_inputs: Callable[[], dict[str, Tensor]]
    settings: dict[str, Any]


_ARCHITECTURES = [
    _Architecture("BertModel", _text, _TEXT),
    _Architecture("RobertaForSequenceClassification", _text, _TEXT),
    _Architecture("DistilBertModel", _text, _TEXT | {"hidden_dim": 64}),
    _Architecture("AlbertModel", _text, _TEXT | {"embedding_size": 16}),
    _Architecture(
        "DebertaV2Model",
        _text,
        _TEXT | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    ),
    _Architecture("MPNetModel", _text, _TEXT),
    _Architecture(
        "MobileBertModel",
        _text,
        _TEXT | {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16},
    ),
    _Architecture("GPT2LMHeadModel", _text, _TEXT),
    _Architecture("LlamaForCausalLM", _text, _GROUPED),
    _Architecture("Qwen3ForCausalLM", _text, _GROUPED),
    _Architecture("Gemma2ForCausalLM", _text, _GROUPED | {"sliding_window": 4}),
    _Architecture("Phi3ForCausalLM", _text, _TEXT),
    _Architecture("MixtralForCausalLM", _text, _GROUPED | {"num_local_experts": 4}),
    _Architecture(
        "T5ForConditionalGeneration",
        _translation,
        {
            "vocab_size": _VOCABULARY,
            "d_model": 32,
            "d_kv": 8,
            "d_ff": 64,
            "num_layers": 1,
            "num_heads": 4,
        },
    ),
    _Architecture("BartModel", _translation, _TWO_STACKS),
    _Architecture("ViTForImageClassification", _image, _PATCHES),
    _Architecture("Dinov2Model", _large_image, _PATCHES),
    _Architecture("CLIPVisionModel", _image, _PATCHES),
    _Architecture(
        "SwinModel",
        _image,
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 2],
            "num_heads": [2, 4],
            "window_size": 4,
        },
    ),
    _Architecture(
        "ResNetModel", _image, {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}
    ),
    _Architecture(
        "ConvNextV2Model", _image, {"num_stages": 2, "hidden_sizes": [16, 32], "depths": [1, 1]}
    ),
    _Architecture("MobileNetV2Model", _large_image, {"depth_multiplier": 0.25}),
    _Architecture(
        "MobileViTModel",
        _large_image,
        {
            "hidden_sizes": [16, 16, 16],
            "neck_hidden_sizes": [8, 8, 8, 16, 16, 16, 32],
            "image_size": 64,
        },
    ),
    _Architecture(
        "SegformerForSemanticSegmentation",
        _image,
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "hidden_sizes": [16, 32],
            "sr_ratios": [2, 1],
            "decoder_hidden_size": 16,
        },
    ),
    _Architecture(
        "YolosForObjectDetection",
        _image,
        _PATCHES | {"image_size": [48, 48], "num_detection_tokens": 5},
    ),
    _Architecture(
        "WhisperModel",
        _transcription,
        _TWO_STACKS | {"num_mel_bins": 16, "max_source_positions": 20},
    ),
    _Architecture("Wav2Vec2ForCTC", _wave, _WAVES),
    _Architecture("HubertModel", _wave, _WAVES),
    _Architecture("WavLMModel", _wave, _WAVES),
    _Architecture("Wav2Vec2ConformerModel", _wave, _WAVES),
    _Architecture(
        "ASTForAudioClassification",
        _floats("input_values", 40, 32),
        _WIDTHS | {"max_length": 40, "num_mel_bins": 32},
    ),
]


class _ByKeyword(nn.Module):
    def __init__(self, model: nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        results = self.model(**dict(zip(self.names, inputs, strict=True)))
        return [x for x in results.values() if isinstance(x, Tensor)]


@torch.no_grad()
def _randomize(model: nn.Module) -> None:
    """Draw new weights, since the library's tiny weights and zero biases would hide most faults."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            parameter.normal_(std=parameter[0].numel() ** -0.5)
        else:
            parameter.add_(torch.randn_like(parameter), alpha=0.1)


def cases() -> Iterator[Case]:
    # Imported here, since that takes seconds.
    import transformers

    for each in _ARCHITECTURES:
        torch.manual_seed(0)
        head = getattr(transformers, each.head)
        model = head(head.config_class(**each.settings, use_cache=False))
        _randomize(model)
        calls = [each.make_inputs() for _ in range(2)]
        wrapped = _ByKeyword(model, list(calls[0])).eval()
        yield Case(each.head, wrapped, [tuple(inputs.values()) for inputs in calls])
