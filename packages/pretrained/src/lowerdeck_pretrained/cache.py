"""Key-value caches that are a compiled model's state, behind the `Cache` interface of the library.

The library's own static cache counts the tokens that it has seen. A runner gives the position with
each call instead, and starts again by giving 0.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from lowerdeck import UnsupportedError

_ATTENTION_LAYERS = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


class LayerState(nn.Module):
    """The keys and values of one attention layer, each of shape [1, heads, capacity, depth]."""

    keys: Tensor
    values: Tensor

    def __init__(self, filled: Any, capacity: int) -> None:
        """Take the other sizes from `filled`, a layer of a cache that the model has written."""
        super().__init__()
        for name in ("keys", "values"):
            _, heads, _, depth = getattr(filled, name).shape
            self.register_buffer(name, torch.zeros(1, heads, capacity, depth))


class KeyValueCache(nn.Module):
    """The state of a decoder's self-attention.

    A layer with a sliding window holds every position too, and the model's mask hides the old ones.
    """

    def __init__(self, filled: Any, capacity: int, model: Any) -> None:
        """Lay the state out as `filled`, the cache that `model` made for itself in one call."""
        super().__init__()
        self.capacity = capacity
        self.layers = nn.ModuleList(
            # A layer that reads the keys of another stores none.
            nn.Module() if layer.keys is None else LayerState(layer, capacity)
            for layer in _attention_layers(filled, model)
        )

    def at(self, position: Tensor, count: int) -> cache_utils.Cache:
        """Return the cache for a call that appends `count` tokens to the first `position` ones."""
        start = position.reshape(())
        torch._assert_async(
            (start >= 0) & (start + count <= self.capacity),
            f"The context of {self.capacity} tokens is full. Start again at position 0.",
        )
        layers: list[Any] = [
            PositionedLayer(state.keys, state.values, start)
            if isinstance(state, LayerState)
            else cache_utils.DummyLayer()
            for state in self.layers
        ]
        return cache_utils.Cache(layers)


class PositionedLayer(cache_utils.CacheLayerMixin):
    """A cache layer over given tensors, whose first `length` positions are filled.

    Later positions may hold an earlier text. The causal mask hides them until they are overwritten.
    """

    is_compileable = True
    is_sliding = False
    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, length: Tensor | int) -> None:
        super().__init__()
        self.keys, self.values, self.length = keys, values, length
        self.is_initialized = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing, since the tensors exist from the start."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        positions = torch.arange(key_states.shape[2]) + self.length
        self.keys.index_copy_(2, positions, key_states)
        self.values.index_copy_(2, positions, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return int(self.keys.size(2))


def _attention_layers(cache: Any, model: Any) -> Sequence[Any]:
    """Return the layers of a cache, and raise if they hold anything but keys and values."""
    layers: Sequence[Any] = getattr(cache, "layers", ())
    others = {type(layer) for layer in layers} - {*_ATTENTION_LAYERS, cache_utils.DummyLayer}
    if not layers or others:
        kinds = ", ".join(sorted(kind.__name__ for kind in others)) or "no key-value cache"
        raise UnsupportedError(
            f"A {type(model).__name__} keeps other state between tokens than the keys and values "
            f"of attention ({kinds}). Write a module that runs one step on such state, and give "
            "it to `lowerdeck.compile`."
        )
    return layers
