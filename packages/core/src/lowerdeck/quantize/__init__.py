"""The quantizer, which turns a float graph into a quantized one under a target's policy.

`quantizer` drives the steps. `layer_schemes` gives each node a scheme, and `selection` decides
which nodes are quantized. `calibration` finds the ranges of activations, `outliers` makes up for
large channels, `weights` and `dynamic` round the constants, and `rebuilding` writes the quantized
graph. `self_check` then judges the result, with the measures in `quality`.
"""

from lowerdeck.quantize.boundary import ConvertingSession
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.quality.layer_noise import LayerNoise, Simulation, decibels
from lowerdeck.quantize.quantizer import Quantizer
from lowerdeck.quantize.summary import Summary
from lowerdeck.quantize.tuning import reach_goal

__all__ = [
    "ConvertingSession",
    "LayerNoise",
    "Quantize",
    "Quantizer",
    "Simulation",
    "Summary",
    "decibels",
    "reach_goal",
]
