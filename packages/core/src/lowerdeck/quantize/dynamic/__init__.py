"""Rounds the weights of linear layers under a dynamic scheme, once for all methods."""

from lowerdeck.quantize.dynamic.rounding import RoundedWeights, round_dynamic_layers
from lowerdeck.quantize.dynamic.sensitivity import attention_value_weights

__all__ = [
    "RoundedWeights",
    "attention_value_weights",
    "round_dynamic_layers",
]
