"""Makes `FakeQuantize` modules traceable. They branch on buffers, which export cannot read."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from lowerdeck.errors import LowerdeckError

_SWITCHES = ("observer_enabled", "fake_quant_enabled")


def freeze_fake_quantizers(items: Mapping[str, Any]) -> int:
    """Make each fake quantizer's switches Python constants, and return how many there are."""
    quantizers = {
        name: item
        for name, item in items.items()
        if issubclass(type(item), torch.nn.Module)
        and all(x in vars(item).get("_buffers", ()) for x in _SWITCHES)
    }
    for name, module in quantizers.items():
        _freeze(name, module)
    return len(quantizers)


def _freeze(name: str, module: Any) -> None:
    is_observing, is_on = (int(module._buffers[switch][0]) for switch in _SWITCHES)
    is_learnable = "static_enabled" in module._buffers
    if is_learnable:
        is_observing = int(module.static_enabled[0])
    is_fixed = "FixedQParams" in type(getattr(module, "activation_post_process", None)).__name__
    if is_observing and not is_fixed:
        raise LowerdeckError(
            f"The fake quantizer `{name}` is still observing, so each call would change its "
            "scale. `eval()` does not stop that: after training or calibration, call "
            "`model.apply(torch.ao.quantization.disable_observer)`."
        )
    owner: Any = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
    if owner.__name__ == "FusedMovingAvgObsFakeQuantize":
        # The fused operator derives its scales from the observed range, and writes them back.
        for buffer in ("scale", "zero_point"):
            module._buffers[buffer] = module._buffers[buffer].clone()
        channels = module.activation_post_process.min_val.numel()
        module.forward(torch.zeros([1] * max(module.ch_axis, 0) + [channels, 1]))
        module.forward = super(owner, module).forward
    if is_learnable and owner.__name__ == "_LearnableFakeQuantize":
        module.forward = _with_learned_scales(module) if is_on else torch.clone
    for switch, setting in zip(_SWITCHES, (0, is_on), strict=True):
        del module._buffers[switch]
        setattr(module, switch, (setting,))


def _with_learned_scales(module: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a learnable quantizer's function, without the writes that tidy its parameters."""
    scale, zero_point = module.scale.detach().clamp(min=module.eps), module.zero_point.detach()
    if module.qscheme in (torch.per_channel_symmetric, torch.per_tensor_symmetric):
        zero_point = torch.zeros_like(zero_point)
    axis, limits = module.ch_axis, (module.quant_min, module.quant_max)
    if module.qscheme in (torch.per_channel_symmetric, torch.per_channel_affine):
        per_channel = torch._fake_quantize_learnable_per_channel_affine
        return lambda x: per_channel(x, scale, zero_point, axis, *limits)
    return lambda x: torch._fake_quantize_learnable_per_tensor_affine(x, scale, zero_point, *limits)
