"""Llama decoders that take one token a call and hold their key-value cache as state."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.inputs import ModelAndInputs, random_tokens


@dataclass(frozen=True)
class LlamaConfig:
    vocabulary: int
    width: int
    depth: int
    heads: int
    kv_heads: int
    hidden: int
    context: int

    @property
    def head_size(self) -> int:
        return self.width // self.heads


BABY_LLAMA = LlamaConfig(
    vocabulary=512, width=128, depth=4, heads=4, kv_heads=2, hidden=352, context=64
)
LLAMA_50M = LlamaConfig(
    vocabulary=16000, width=512, depth=12, heads=8, kv_heads=4, hidden=1408, context=512
)


class LlamaLayer(nn.Module):
    keys: Tensor
    values: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.head_size = config.head_size
        width, kv_width = config.width, config.kv_heads * config.head_size
        self.q = nn.Linear(width, width, bias=False)
        self.k = nn.Linear(width, kv_width, bias=False)
        self.v = nn.Linear(width, kv_width, bias=False)
        self.o = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, config.hidden, bias=False)
        self.up = nn.Linear(width, config.hidden, bias=False)
        self.down = nn.Linear(config.hidden, width, bias=False)
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        cache_shape = (1, config.kv_heads, config.context, config.head_size)
        self.register_buffer("keys", torch.zeros(cache_shape))
        self.register_buffer("values", torch.zeros(cache_shape))

    def forward(
        self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        normed = self.norm1(x)
        q, k, v = (self._split_heads(project(normed)) for project in (self.q, self.k, self.v))
        q, k = self._rotate(q, cos, sin), self._rotate(k, cos, sin)
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)
        attended = F.scaled_dot_product_attention(q, self.keys, self.values, mask, enable_gqa=True)
        x = x + self.o(attended.transpose(1, 2).flatten(2))
        normed = self.norm2(x)
        result: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result

    def _split_heads(self, x: Tensor) -> Tensor:
        heads: Tensor = x.unflatten(-1, (-1, self.head_size))
        return heads.transpose(1, 2)

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = self.head_size // 2
        return x * cos + torch.cat((-x[..., half:], x[..., :half]), -1) * sin


class Llama(nn.Module):
    cos: Tensor
    sin: Tensor
    slots: Tensor

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocabulary, config.width)
        self.norm = nn.RMSNorm(config.width, 1e-5)
        self.layers = nn.ModuleList(LlamaLayer(config) for _ in range(config.depth))
        self.head = nn.Linear(config.width, config.vocabulary, bias=False)
        half = config.head_size // 2
        frequencies = 10000 ** (-torch.arange(half) / half)
        angles = torch.outer(torch.arange(config.context), frequencies).repeat(1, 2)
        self.register_buffer("cos", angles.cos())
        self.register_buffer("sin", angles.sin())
        self.register_buffer("slots", torch.arange(config.context))

    def forward(self, token: Tensor, position: Tensor) -> Tensor:
        x, mask = self.embed(token), self.slots <= position[:, None]
        for layer in self.layers:
            x = layer(x, position, self.cos[position], self.sin[position], mask)
        logits: Tensor = self.head(self.norm(x))
        return logits


def decode_step(config: LlamaConfig, position: int) -> tuple[Tensor, Tensor]:
    """Return the inputs that decode a random token at this position."""
    return random_tokens(config.vocabulary, 1), torch.tensor([position])


def llama(config: LlamaConfig) -> ModelAndInputs:
    def make_inputs() -> tuple[Tensor, ...]:
        return random_tokens(config.vocabulary, 1), torch.randint(config.context, (1,))

    return Llama(config), make_inputs


def baby_llama() -> ModelAndInputs:
    return llama(BABY_LLAMA)


def llama_50m() -> ModelAndInputs:
    return llama(LLAMA_50M)
