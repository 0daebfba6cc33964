"""The edits with which an expert speeds a model up for ExecuTorch."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.flows import EXECUTORCH
from models.llama import LlamaLayer

MODELS = ("baby_llama", "llama_50m", "minilm", "vit_tiny", "whisper_encoder")


def load_operators() -> None:
    """Register the `llama::` operators with torch and with the runtime, which lacks them."""
    from executorch.extension.pybindings import portable_lib  # noqa: F401, I001
    from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401


class _FusedLayer(LlamaLayer):
    """A layer on ExecuTorch's `llama::` operators. Caches are [batch, position, head, depth]."""

    def forward(
        self, x: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        normed, start = self.norm1(x), position[0].item()
        torch._check(start >= 0)
        torch._check(start < self.keys.shape[1])
        q, k, v = (
            project(normed).unflatten(-1, (-1, self.head_size))
            for project in (self.q, self.k, self.v)
        )
        q, k = self._rotate(q, cos, sin), self._rotate(k, cos, sin)
        torch.ops.llama.update_cache(k, self.keys, start)
        torch.ops.llama.update_cache(v, self.values, start)
        attended = torch.ops.llama.custom_sdpa(q, self.keys, self.values, start, None, 0.0, True)
        x = x + self.o(attended.flatten(2))
        normed = self.norm2(x)
        result: Tensor = x + self.down(F.silu(self.gate(normed)) * self.up(normed))
        return result


def _edit(model: nn.Module) -> None:
    module: Any
    for module in model.modules():
        if isinstance(module, LlamaLayer):
            load_operators()
            module.__class__ = _FusedLayer
            module.keys, module.values = (
                cache.transpose(1, 2).contiguous() for cache in (module.keys, module.values)
            )
        elif hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation("eager")


EXPERT = replace(EXECUTORCH, name=f"expert-{EXECUTORCH.name}", warms_up_as=EXECUTORCH, edit=_edit)
