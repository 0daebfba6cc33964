"""Quantization: what to quantize, with which ranges, and the pass that does it."""

from lowerdeck.quantize.ends import ConvertingSession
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
