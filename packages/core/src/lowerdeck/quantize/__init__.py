"""The quantizer, which turns a float graph into a quantized one under a target's policy.

`quantizer` drives the steps: `layer_schemes` gives each node a scheme, `selection` decides which
nodes are quantized, `calibration` and `ranges` find the scales of activations, `weights` those of
constants, and `rebuilding` writes the quantized graph. `mending` checks that graph against
the float one, and quantizes again with more precision where it is broken.
"""

from lowerdeck.quantize.boundary import ConvertingSession
from lowerdeck.quantize.layer_noise import LayerNoise, Simulation, decibels
from lowerdeck.quantize.options import Quantize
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
