"""Architectures from `transformers`, as their users import them, with random weights.

Each function imports the library itself: that takes seconds, and other models do not need it.
"""

import torch
from torch import Tensor, nn

from models.inputs import ModelAndInputs, floats, random_tokens


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor:
        first: Tensor = self.model(*inputs)[0]
        return first


def minilm() -> ModelAndInputs:
    from transformers import BertConfig, BertModel

    config = BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    mask = (torch.arange(128) < 100).long()[None]
    model = FirstOutput(BertModel(config, add_pooling_layer=False))
    return model, lambda: (random_tokens(config.vocab_size, 128), mask)


def vit_tiny(layers: int = 12) -> ModelAndInputs:
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(hidden_size=192, num_attention_heads=3, intermediate_size=768)
    config.num_labels, config.num_hidden_layers = 1000, layers
    return FirstOutput(ViTForImageClassification(config)), floats((1, 3, 224, 224))


def whisper_encoder() -> ModelAndInputs:
    from transformers import WhisperConfig, WhisperModel

    return FirstOutput(WhisperModel(WhisperConfig()).encoder), floats((1, 80, 3000))
