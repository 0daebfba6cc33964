"""Keeps the keys and values of cross-attention in the decoder's own state.

The stock runners share no memory between methods, so the encoder cannot leave them there. The
decoder projects the encoder's output at position 0, and only reads the result at later positions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from lowerdeck import UnsupportedError
from lowerdeck_pretrained.cache import PositionedLayer


class _Projection(nn.Module):
    """A linear layer on the encoder's output, with its last result, split into heads."""

    stored: Tensor

    def __init__(self, linear: nn.Module, heads: int, capacity: int, depth: int) -> None:
        super().__init__()
        self.linear = linear
        self.register_buffer("stored", torch.zeros(1, heads, capacity, depth))

    def forward(self, encoded: Tensor) -> None:
        split = _split_heads(self.linear(encoded), self.stored.shape[1])
        self.stored.narrow(2, 0, encoded.shape[1]).copy_(split)


class CrossAttentionCache(nn.Module):
    """The state of a decoder's cross-attention, for up to `capacity` encoded rows."""

    def __init__(self, model: Any, decode: Callable[[], Any], capacity: int) -> None:
        """Find the layers that make the keys and values, by watching one call of `decode`.

        That function runs the model on one token, and returns the cache that the model made.
        """
        super().__init__()
        results: dict[nn.Module, Tensor] = {}
        hooks = [
            module.register_forward_hook(lambda layer, _, result: results.update({layer: result}))
            for module in model.modules()
            if isinstance(module, nn.Linear)
        ]
        try:
            layers = decode().cross_attention_cache.layers
        finally:
            for hook in hooks:
                hook.remove()

        def projection_of(cached: Tensor) -> _Projection:
            _, heads, rows, depth = cached.shape
            for linear, result in results.items():
                fits = result.shape == (1, rows, heads * depth)
                if fits and torch.equal(_split_heads(result, heads), cached):
                    return _Projection(linear, heads, capacity, depth)
            raise UnsupportedError(
                f"In a {type(model).__name__}, the keys and values of cross-attention are not "
                "plain linear projections of the encoder's output. Give its encoder and its "
                "decoder to `lowerdeck.compile` as methods of your own."
            )

        filled = [layer for layer in layers if layer.keys is not None]
        self.keys = nn.ModuleList(projection_of(layer.keys) for layer in filled)
        self.values = nn.ModuleList(projection_of(layer.values) for layer in filled)

    def at(self, position: Tensor, encoded: Tensor) -> cache_utils.Cache:
        """Return the cache for one call. At position 0, fill it from the encoder's output first."""

        def project(encoded: Tensor) -> Tensor:
            for projection in (*self.keys, *self.values):
                projection(encoded)
            return encoded.new_zeros(())

        def keep(encoded: Tensor) -> Tensor:
            return encoded.new_zeros(())

        # PyTorch lets a branch write in place only where no gradients are recorded.
        with torch.no_grad():
            torch.cond(position[0] == 0, project, keep, (encoded,))
        # Rows beyond this output's length are left from a longer one.
        rows = encoded.shape[1]
        layers: list[Any] = [
            PositionedLayer(
                keys.get_buffer("stored")[:, :, :rows],
                values.get_buffer("stored")[:, :, :rows],
                rows,
            )
            for keys, values in zip(self.keys, self.values, strict=True)
        ]
        return cache_utils.Cache(layers)


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2)
