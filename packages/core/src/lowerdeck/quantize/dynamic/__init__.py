"""Rounds the weights of linear layers under a dynamic scheme, once for all methods."""

from lowerdeck.quantize.dynamic.calls import with_listed_batches
from lowerdeck.quantize.dynamic.rounding import RoundedWeights, round_dynamic_layers

__all__ = ["RoundedWeights", "round_dynamic_layers", "with_listed_batches"]
