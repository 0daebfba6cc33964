"""Quantization: what to quantize, with which ranges, and the pass that does it."""

from lowerdeck.quantize.ends import ConvertingSession
from lowerdeck.quantize.options import Quantize
from lowerdeck.quantize.quantizer import Quantizer

__all__ = ["ConvertingSession", "Quantize", "Quantizer"]
