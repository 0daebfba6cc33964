"""The steps from a model's token vectors to one embedding, as its `modules.json` lists them.

That file belongs to the sentence-transformers format. A model without it takes the mean.
"""

from collections.abc import Callable, Mapping
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowerdeck import UnsupportedError
from lowerdeck_pretrained.checkpoint import Checkpoint


def _weighted_mean(vectors: Tensor, weights: Tensor) -> Tensor:
    return (weights @ vectors) / weights.sum(2, keepdim=True).clamp(min=1e-9)


def _first(vectors: Tensor, mask: Tensor) -> Tensor:
    return vectors[:, :1]


def _maximum(vectors: Tensor, mask: Tensor) -> Tensor:
    return (vectors + (mask.mT - 1) * 1e9).amax(1, keepdim=True)


def _sum_over_root(vectors: Tensor, mask: Tensor) -> Tensor:
    return (mask @ vectors) / mask.sum(2, keepdim=True).clamp(min=1e-9).sqrt()


def _mean_by_position(vectors: Tensor, mask: Tensor) -> Tensor:
    return _weighted_mean(vectors, mask * torch.arange(1, mask.shape[2] + 1))


def _last(vectors: Tensor, mask: Tensor) -> Tensor:
    ordinals = mask * torch.arange(1, mask.shape[2] + 1)
    return (ordinals == ordinals.amax(2, keepdim=True)).float() @ vectors


_MODES: Mapping[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("pooling_mode_cls_token", _first),
    "max": ("pooling_mode_max_tokens", _maximum),
    "mean": ("pooling_mode_mean_tokens", _weighted_mean),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", _sum_over_root),
    "weightedmean": ("pooling_mode_weightedmean_tokens", _mean_by_position),
    "lasttoken": ("pooling_mode_lasttoken", _last),
}
"""Each mode's flag in a configuration, and its function of [1, n, width] and a [1, 1, n] mask.

The results of several modes are joined in this order.
"""
_ACTIVATIONS = {
    kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)
}


class _Normalize(nn.Module):
    def forward(self, embedding: Tensor) -> Tensor:
        return F.normalize(embedding)


class Pooling(nn.Module):
    """Pools the vectors of the tokens under a mask, and applies the model's further modules."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.modes, self.steps = ["mean"], nn.Sequential()
        for module in checkpoint.json("modules.json") or ():
            library, _, kind = module["type"].rpartition(".")
            is_stock = library.partition(".")[0] == "sentence_transformers"
            if is_stock and kind == "Pooling":
                self.modes = _modes(checkpoint, module["path"])
            elif is_stock and kind == "Dense":
                self.steps.extend(_dense(checkpoint, module["path"]))
            elif is_stock and kind == "Normalize":
                self.steps.append(_Normalize())
            elif not (is_stock and kind == "Transformer"):
                raise _unsupported(checkpoint, f"the module {module['type']}")

    @property
    def summary(self) -> str:
        """A phrase that says how the embedding is made."""
        is_normalized = self.steps and isinstance(self.steps[-1], _Normalize)
        return f"{' and '.join(self.modes)} pooling" + (", normalized" if is_normalized else "")

    def forward(self, vectors: Tensor, attention_mask: Tensor) -> Tensor:
        mask = attention_mask.float().unsqueeze(1)
        pooled = torch.cat([_MODES[mode][1](vectors, mask) for mode in self.modes], dim=2)
        embedding: Tensor = self.steps(pooled.flatten(1))
        return embedding


def _modes(checkpoint: Checkpoint, folder: str) -> list[str]:
    config = _configuration(checkpoint, folder)
    modes = config.get("pooling_mode") or [m for m, (flag, _) in _MODES.items() if config.get(flag)]
    modes = [modes] if isinstance(modes, str) else modes
    if not modes or not set(modes) <= set(_MODES):
        raise _unsupported(checkpoint, f"the pooling modes {modes}")
    return list(modes)


def _dense(checkpoint: Checkpoint, folder: str) -> list[nn.Module]:
    config = _configuration(checkpoint, folder)
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS:
        raise _unsupported(checkpoint, f"the activation {activation}")
    if not (path := checkpoint.file(f"{folder}/model.safetensors")):
        raise _unsupported(checkpoint, f"a dense layer without {folder}/model.safetensors")
    linear = nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    weights = safetensors.torch.load_file(path)
    linear.load_state_dict({name.removeprefix("linear."): x for name, x in weights.items()})
    return [linear.requires_grad_(False), _ACTIVATIONS[activation]()]


def _configuration(checkpoint: Checkpoint, folder: str) -> Any:
    if (config := checkpoint.json(f"{folder}/config.json")) is None:
        raise _unsupported(checkpoint, f"a module without {folder}/config.json")
    return config


def _unsupported(checkpoint: Checkpoint, part: str) -> UnsupportedError:
    return UnsupportedError(
        f"{checkpoint.name} makes its embedding with {part}, which `lowerdeck pretrained` does not "
        "take. Wrap the model in a module of your own, and give that to `lowerdeck.compile`."
    )
